"""Benchmarks. Run them from the repository root, with nothing else running: see docs/benchmarks.md."""
