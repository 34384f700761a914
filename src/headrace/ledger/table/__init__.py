"""Rows, cells, tags, groups and progress, and the facts that change them. It knows no policy, and decides nothing."""
