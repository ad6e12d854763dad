"""Refuses a job whose ranks were given different settings, data or weights."""

from __future__ import annotations

from typing import Any, Mapping

from swin.config import Config
from swin.config.keys import Scope, keys_in
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.formats import Weights
from swin.run.resolve import fingerprints


def check_ranks_agree(
    ranks: Ranks,
    cfg: Config,
    weights: Weights | None,
    arguments: Mapping[str, Any],
    contents: Mapping[str, Any],
) -> None:
    """Compare every rank with rank 0. `contents` are fingerprints, which no message shows."""
    if ranks.world_size == 1:
        return
    # What a path leads to is compared by its content instead.
    keys = {key: value for key, value in cfg.values.items() if key not in keys_in(Scope.LOCAL)}
    hidden = {**contents, "the weights": weights and fingerprints.of_weights(weights)}
    first, *others = ranks.all_gather({**hidden, **arguments, **keys})
    for rank, other in enumerate(others, 1):
        differences = [
            name if name in hidden else f"{name} ({first[name]!r:.60} and {other[name]!r:.60})"
            for name in first
            if other[name] != first[name]
        ]
        if differences:
            raise InputError(
                f"Ranks 0 and {rank} differ in {', '.join(differences[:4])}. Give every rank the "
                "same settings and the whole data, with any random split seeded: swin divides the "
                "work itself."
            )
