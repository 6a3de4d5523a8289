"""From names of shards to samples that are still encoded, and back."""
