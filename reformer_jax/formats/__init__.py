"""Readers for the files that users hold, one module a format."""
