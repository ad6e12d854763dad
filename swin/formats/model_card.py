"""Writes the README.md of an exported folder: the model's data, scores, input and recipe."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

from swin.data.transforms.preprocess import Preprocessing
from swin.errors import some_of
from swin.version import __version__

_LOADING = {
    "timm": "import timm\n\n"
    'model = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()',
    "transformers": "from transformers import AutoModelForImageClassification\n\n"
    'model = AutoModelForImageClassification.from_pretrained("THIS_FOLDER")',
}
_MOST_CLASSES = 50


@dataclass(frozen=True)
class History:
    """What is known of how a model came about, as titles with their values."""

    name: str = "Swin Transformer"
    data: Mapping[str, Any] = field(default_factory=dict)
    scores: Mapping[str, str] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)  # config keys


def model_card(
    library: str,
    history: History,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    caveats: Sequence[str],
) -> str:
    inputs = {
        "Fitting": preprocessing.describe(),
        "Filter": preprocessing.evaluation_filter,
        "Mean": list(preprocessing.mean),
        "Standard deviation": list(preprocessing.std),
    }
    recipe = "\n".join(f"{key}: {json.dumps(value)}" for key, value in history.recipe.items())
    tag, loading = "image-classification", _LOADING[library]
    if preprocessing.whole:
        tag = "image-segmentation"
        loading = loading.replace("ImageClassification", "SemanticSegmentation")
    parts = [
        f"---\nlibrary_name: {library}\npipeline_tag: {tag}\ntags: [swin]\n---",
        f"# {history.name}",
        f"Exported by swin {__version__}. Its {len(classes):,} outputs are "
        f"{some_of(classes, _MOST_CLASSES)}.",
        f"```python\n{loading}\n```",
        "## Input",
        _table(inputs),
        *caveats,
        "## Data",
        _table(history.data) or "The weights do not record their data.",
        "## Scores",
        _table(history.scores) or "No evaluation of these very weights is recorded.",
    ]
    if history.scores:
        parts.append(
            "They are on the run's validation images, which may have chosen these weights."
        )
    if recipe:
        parts += ["## Recipe", "The keys that differ from swin's defaults:", f"```\n{recipe}\n```"]
    return "\n\n".join(parts) + "\n"


def _table(rows: Mapping[str, Any]) -> str:
    cells = {title: str(value).replace("|", "\\|") for title, value in rows.items()}
    lines = [f"| {title} | {value} |" for title, value in cells.items()]
    return "\n".join(["| | |", "|---|---|", *lines]) if lines else ""
