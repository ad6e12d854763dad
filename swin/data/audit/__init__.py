"""Checks a data set once it is read. The checks log or raise, and never change the data."""
