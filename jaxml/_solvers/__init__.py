"""The one descent loop, pairs, neighbours and transport."""
