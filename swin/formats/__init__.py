"""Read and write weights: our checkpoints, other libraries' layouts, and resizing to a model."""
