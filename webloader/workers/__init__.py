"""Worker processes: tasks in, ordered results out."""
