"""The one training loop, and the schedule, records and checkpoints around it."""
