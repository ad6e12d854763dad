"""A training run: resolving its config, the loop, its folder and records, folds and probes."""
