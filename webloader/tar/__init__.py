"""From bytes to tables of samples that are still encoded, and back."""
