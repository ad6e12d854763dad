"""Weights on disk: our checkpoints, other libraries' layouts, and fitting them to a model."""
