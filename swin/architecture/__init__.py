"""A model, its costs and its partition, without torch, so that checking a config is instant."""
