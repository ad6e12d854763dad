"""Finds the splits of a data set: folders, tables, WebDataset, Datasets and built-in sets."""
