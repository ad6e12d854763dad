"""Turns a data set into batches.

`layouts` finds the training and validation splits, `index` reads them with `io`, `sources` and
`tables`, and `targets` parses their labels. `audit` checks the result. `loader` makes batches, with
`images` and `transforms`.
"""
