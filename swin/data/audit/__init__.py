"""Checks the data after discovery. It warns or refuses, and never changes what is read."""
