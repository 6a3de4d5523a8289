"""Where every sample of a shard lies, for a true shuffle and for random access."""
