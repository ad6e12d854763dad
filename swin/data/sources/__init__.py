"""Reads images and labels from folders, archives, PyTorch Datasets and the built-in data sets."""
