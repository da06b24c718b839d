"""The stages that optimizers are chained from."""
