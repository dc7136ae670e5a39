"""A checkpoint as a list of layers, with the precision of each matrix."""
