"""Vectors and dense matrices typed as text or saved from a spreadsheet."""
