"""Writes HTML pages, CSV files and heat maps for a person to read."""
