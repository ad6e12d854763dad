"""The optimizers, their parameter groups, the schedule and the EMA."""
