"""Optimal transport to landmarks, for virtual points."""
