"""Finding this process's rank, and keeping all ranks in step."""
