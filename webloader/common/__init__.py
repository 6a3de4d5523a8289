"""Small tools that know nothing of shards."""
