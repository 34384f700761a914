"""Calls that cannot be answered yet. Each is filed under what it lacks, and only a change to that looks at it again."""
