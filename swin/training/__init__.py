"""This package holds the training loop, with its run folder, logs and progress display."""
