"""Writes docs/reference.md from the declarations of the config keys, and of needs and offers."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any, Iterable, Sequence

from swin.config import needs
from swin.config.keys import KEYS
from swin.formats import FORMATS
from swin.model.architecture import SHIPPED
from swin.objectives import OBJECTIVES, objective_class

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

# Each capability of an export format, by the setting that needs it
EXPORT_NEEDS = {
    "dense_head": "`MODEL.TASK segmentation`",
    "spatial_mlp": "`MODEL.TYPE swin_mlp`",
    "experts": "`MODEL.TYPE swin_moe`",
    "expert_capacity": "`MODEL.SWIN_MOE.EVAL_CAPACITY True`",
    "custom_model": "A registered block, or a changed `model`",
    "end_to_end": "`--end-to-end`",
    "conv_stem": "`MODEL.STEM conv`",
    "always_shift": "`MODEL.ALWAYS_SHIFT`, where it changes a classifier's windows",
    "extra_norms": "`EXTRA_NORM_PERIOD`",
    "qk_scale": "`QK_SCALE`",
    "absolute_positions": "`APE`",
    "no_patch_norm": "`PATCH_NORM False`",
    "no_qkv_bias": "`QKV_BIAS False`",
    "any_channels": "`IN_CHANS` other than 3",
    "pretrained_windows": "`PRETRAINED_WINDOW_SIZES`",
    "int8": "`--int8`",
    "dense_int8": "`--int8` with `MODEL.TASK segmentation`",
}

TEMPLATE = """\
# Reference

This page lists [what cannot be combined](#what-cannot-be-combined), [what each export format
holds](#export-formats) and [every config key](#keys). `scripts/write_reference.py` generates it.

## What cannot be combined

In each row, every feature on the left is refused together with every feature on the right, by a
message that names both. A key without a value stands for any value that turns its feature on, and
`MODEL.KERNELS` for any but `auto`. Data and weights that do not fit are refused when they are read.

{refusals}

## Export formats

Only a model with a classifier, a regressor or a head for masks can be exported. A format is also
refused at image sizes where its library would compute [other outputs](weights.md).

{exports}

## Keys

`swin keys WORD` searches this list. Some tasks have other defaults:

{task_defaults}

{keys}
"""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def spelled(value: Any) -> str:
    """Return a value as it is written in a YAML file."""
    return json.dumps(value) if isinstance(value, list) or value in (None, "") else str(value)


def all_features() -> list[needs.Feature]:
    """Return every feature that swin declares, named in Markdown."""
    features = [needs.task_feature(task) for task in OBJECTIVES]
    features += [needs.block_feature(name, name == "swin_moe") for name in SHIPPED.values()]
    features += [needs.device_feature(device) for device in needs.DEVICE_LACKS]
    for declared in needs.KEY_FEATURES:
        features += [declared.feature(value) for value in declared.on or [""]]
    features += [value for value in vars(needs).values() if isinstance(value, needs.Feature)]
    titles = [
        (needs.ENSEMBLE, "an ensemble"),
        (needs.PREDICTING_ENSEMBLE, "an ensemble in `predict`"),
        (needs.TRAINED_USER_MODEL, "`model` in training"),
    ]
    titled = []
    for feature in features:
        as_code = f"`{feature.name.strip('`')}`"
        name = next((title for other, title in titles if other is feature), as_code)
        titled.append(feature._replace(name=name))
    return titled


def names_of(features: Iterable[needs.Feature]) -> str:
    """List the features, without a name such as "an ensemble in `predict`" beside "an ensemble"."""
    names = list(dict.fromkeys(feature.name for feature in features))
    return ", ".join(
        name for name in names if " in " not in name or name.split(" in ")[0] not in names
    )


def refusals() -> str:
    features = all_features()
    rows = []
    for need, wording in needs.NEEDS.items():
        users = names_of(feature for feature in features if need in feature.needs)
        lacking = names_of(feature for feature in features if need in feature.lacks)
        if users and lacking:
            rows.append([users, wording, lacking])
    return table(["This feature", "needs", "which these do not offer"], rows)


def exports() -> str:
    formats = [format for _, format in sorted(FORMATS.items()) if format.write]
    if unnamed := set().union(*(format.offers for format in formats)) - EXPORT_NEEDS.keys():
        raise SystemExit(f"Add {', '.join(sorted(unnamed))} to EXPORT_NEEDS in {__file__}.")
    rows = (
        [setting, *("yes" if need in format.offers else "no" for format in formats)]
        for need, setting in EXPORT_NEEDS.items()
    )
    return table(["An export with", *(f"`{format.name}`" for format in formats)], rows)


def task_defaults() -> str:
    rows = []
    for task in OBJECTIVES:
        defaults = objective_class(task).defaults.items()
        changed = [f"`{k} {spelled(v)}`" for k, v in defaults if v != KEYS[k].default]
        if changed:
            rows.append([f"`{task}`", ", ".join(changed)])
    return table(["`MODEL.TASK`", "Defaults"], rows)


def keys() -> str:
    """Return a table of keys for each top-level section of the config."""
    parts = []
    for section, names in itertools.groupby(KEYS, lambda name: "." in name and name.split(".")[0]):
        rows = ([f"`{n}`", f"`{spelled(KEYS[n].default)}`", KEYS[n].meaning] for n in names)
        parts += [f"### {section or 'Top level'}", table(["Key", "Default", "Meaning"], rows)]
    return "\n\n".join(parts)


def page() -> str:
    return TEMPLATE.format(
        refusals=refusals(), exports=exports(), task_defaults=task_defaults(), keys=keys()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
