"""Turns a data set into batches.

`sources` finds the splits, with `io` and `tables`, and `targets` types their labels. `audit` then
checks the result. `loader` makes batches, with `images` and `transforms`.
"""
