"""Samples that are still encoded, whatever format they came from."""
