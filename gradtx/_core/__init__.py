"""Chains: their stages, the route of each leaf, and the `(init, update)` pair round them."""
