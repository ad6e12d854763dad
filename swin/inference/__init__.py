"""The commands that do not train: eval, predict, export, check, plan, data and compare."""
