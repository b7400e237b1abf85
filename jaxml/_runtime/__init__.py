"""How work is compiled, blocked, padded and bounded. It knows nothing of metrics."""
