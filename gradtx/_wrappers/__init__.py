"""Transformations that take other transformations."""
