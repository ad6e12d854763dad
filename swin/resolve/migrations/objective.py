"""Completes what an earlier release stored of a run's objective."""

from __future__ import annotations

from typing import Any, Mapping

from swin.config import flatten

_FIRST_SAMPLING_RULES = {"corrects_logits": True, "ages_moments": False}  # 0.2.0 did not store them


def objective_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state with which that checkpoint's objective continues as it began."""
    state = dict(stored.get("objective", {}))
    if flatten(stored["config"]).get("MODEL.HEAD.SAMPLED_CLASSES"):
        return {**_FIRST_SAMPLING_RULES, **state}
    return state
