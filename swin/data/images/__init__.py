"""Decodes image files, in 8 bits or at their full depth."""
