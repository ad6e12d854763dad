"""Leaves one case of a parametrized test to the slow tier."""

import pytest


def slow(*values, id=None):
    """Return these arguments as a case that scripts/test.sh leaves out by default."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)
