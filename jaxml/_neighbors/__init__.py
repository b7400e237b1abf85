"""Exact searches for nearest neighbours, and long rankings."""
