"""Headrace on Ray."""
