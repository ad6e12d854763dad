"""Keeps a stored run on the rules that it began with, where a later release changed them."""
