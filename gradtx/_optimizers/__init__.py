"""Named optimizers by family, each a short chain."""
