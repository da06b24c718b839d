"""Functions that read a state, or build one from Optax's."""
