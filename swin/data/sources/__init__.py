"""Reads images and labels from folders, archives, Datasets and the built-in sets."""
