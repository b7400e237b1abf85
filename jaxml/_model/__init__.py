"""Feature maps, metrics, results and their file format."""
