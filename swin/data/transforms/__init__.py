"""Resizes, augments, mixes and normalizes images."""
