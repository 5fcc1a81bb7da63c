"""Compare two MODELs."""
