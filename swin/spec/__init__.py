"""Plain descriptions of a model. Nothing here imports torch, so checking a config is instant."""
