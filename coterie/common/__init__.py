"""Types, errors, limits and I/O that depend on no other Coterie package."""
