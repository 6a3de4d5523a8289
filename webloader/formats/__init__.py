"""The kinds of shard: from their bytes to tables of samples, and back."""
