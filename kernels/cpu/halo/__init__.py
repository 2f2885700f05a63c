"""Parting a matrix's own columns from those of other processes, and joining them again."""
