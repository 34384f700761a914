"""Keeps opaque bytes, and knows nothing of rows."""
