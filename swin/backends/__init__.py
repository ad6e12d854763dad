"""Backends: one whole optimizer update, on some device."""
