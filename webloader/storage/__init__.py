"""From names to bytes: patterns, HTTP, object stores, commands, retries and the cache."""
