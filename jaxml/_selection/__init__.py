"""Model selection: what is held out together, and which candidate wins on it."""
