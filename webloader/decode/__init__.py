"""From encoded samples to batches: codecs, crops and collation."""
