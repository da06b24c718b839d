"""The machinery under every transformation: stages, the lift to pytrees, and chains."""
