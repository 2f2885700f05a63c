"""Matrix Market: a compiled parser for ordinary lines, and a careful one for the rest."""
