from swin.cli import run

run()
