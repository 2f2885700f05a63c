"""Matrix Market: SciPy's parser where it can be trusted, and a careful one for the rest."""
