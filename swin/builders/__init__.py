"""Settles the config once, then makes objects of it. Nothing here writes, or sets a global."""
