"""Helpers that tests share. The common ones are importable from here.

This file also loads in the vendors' environments, which have none of the test extras.
"""

from tests.support.commands import Project, Result, cli
from tests.support.configs import SGD, TINY, V2, changed
from tests.support.images import COLOURS, picture, write_classes
from tests.support.jobs import Job, ended, free_port, wait_until
from tests.support.paths import ROOT, STANDINS
from tests.support.tensors import assert_equal, distance, randomised, relative
from tests.support.tiers import slow

__all__ = [
    "COLOURS",
    "Job",
    "Project",
    "ROOT",
    "Result",
    "SGD",
    "STANDINS",
    "TINY",
    "V2",
    "assert_equal",
    "changed",
    "cli",
    "distance",
    "ended",
    "free_port",
    "picture",
    "randomised",
    "relative",
    "slow",
    "wait_until",
    "write_classes",
]
