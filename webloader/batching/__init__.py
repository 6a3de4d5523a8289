"""How samples become batches. Each way is one `BatchingMode`."""
