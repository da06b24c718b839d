"""Number formats: how state is stored and how steps reach narrow weights."""
