"""Which leaves of a model are hidden matrices, and how each lies."""
