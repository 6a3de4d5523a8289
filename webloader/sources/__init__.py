"""What a source is made of: its shards, their manifest, and what is joined to them."""
