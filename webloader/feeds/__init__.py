"""Front ends for data that is not in shards, on the loader's own pool, collation and device transfer."""
