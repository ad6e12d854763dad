"""Backends: one whole optimizer update, on some device. The only importers of vendor packages."""
