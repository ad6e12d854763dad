"""Collectives, and the strategies by which ranks divide an update."""
