"""Arithmetic on arrays, in the forms that XLA compiles best."""
