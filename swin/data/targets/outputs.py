"""Decides which outputs a training split's numbered classes or tags get."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from swin.data.errors import opts
from swin.data.split import Split
from swin.data.targets.raw import MAX_INDEX, check_size
from swin.errors import some_of

log = logging.getLogger(__name__)


def numbered_outputs(train: Split, wanted: int | None, limit: int) -> Split:
    """Give a training split's numbered classes or tags their outputs.

    The number n is output n if the numbers have names or include 0. Otherwise the numbers that
    occur are the outputs, in ascending order. `wanted`, the MODEL.NUM_CLASSES that a user has set,
    may choose the other way.
    """
    if not train.nameless:
        return _with_named_outputs(train, wanted)
    used = len(train.classes)
    count = int(train.classes[-1]) + 1
    by_index = train.classes[0] == "0" and 1 < used != wanted and count <= MAX_INDEX
    if count == used:
        return train
    if not (by_index or wanted == count):
        log.info(f"{train.source}: its {used:,} numbers are taken as names, in ascending order.")
        return train
    if train.labels.ndim > 1:
        check_size(train.source, len(train), count, limit)
    log.info(
        f"{train.source}: the number n is output n, so {count - used:,} outputs have no image. For "
        f"only the numbers that occur, pass {opts('MODEL.NUM_CLASSES', used)}."
    )
    return train.matched_to(list(map(str, range(count))), "the head")


def _with_named_outputs(train: Split, wanted: int | None) -> Split:
    if not (train.numbered and train.labels.ndim == 1):
        return train
    counts = np.bincount(train.labels, minlength=len(train.classes))
    unused = np.flatnonzero(counts == 0).tolist()
    if named := [train.classes[n] for n in unused if train.classes[n] != str(n)]:
        log.warning(
            f"{train.source} has no image of {some_of(named)}. The number 0 is taken as "
            f"{train.classes[0]!r}, and so on in order."
        )
    elif unused and wanted == len(counts) - len(unused):
        kept = [train.classes[n] for n in np.flatnonzero(counts)]
        return replace(train.matched_to(kept, "the head"), numbered=False)
    return train
