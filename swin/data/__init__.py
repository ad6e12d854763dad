"""Turns a data set into batches.

`layouts` finds the splits, `index` reads them with `io`, `sources` and `tables`, and `targets`
types their labels. `audit` checks the result. `loader` makes batches, with `images` and
`transforms`.
"""
