"""Runs the command line, as `python -m swin`."""

from swin.cli import run

run()
