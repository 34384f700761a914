"""Snapshots and checkpoints: writing them, reading them, and reading those of format 1."""
