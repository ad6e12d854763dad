"""Carries out each command, from a checked config to its result."""
