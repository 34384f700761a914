"""Complete pipelines, written to be copied."""
