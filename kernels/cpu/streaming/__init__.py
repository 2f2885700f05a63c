"""The steps of a pass over a matrix on disk, each on one block of its rows."""
