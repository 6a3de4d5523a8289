"""Which sample comes next: dealing shards, shuffling, and mixing sources."""
