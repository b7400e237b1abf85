"""The feature space: scaling, kernel, width, anchors, coordinates, and where the rows are."""
