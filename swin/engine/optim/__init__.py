"""This package holds the optimizers, their parameter groups, the schedule and the EMA."""
