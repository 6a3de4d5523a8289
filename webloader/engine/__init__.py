"""The reader, the workers and the ranks put together into one stream of steps."""
