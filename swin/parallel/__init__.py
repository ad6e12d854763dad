"""Collectives, and the two ways in which ranks divide an update."""
