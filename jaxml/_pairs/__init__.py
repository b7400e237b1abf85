"""Which rows are compared with which: classes, sets of pairs, and batches of them."""
