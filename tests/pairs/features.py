"""The features that are tried in pairs. A new feature adds a line to `FEATURES`.

Each value maps to its config keys, and `runs.py` adds its data, weights and Python arguments.
`swin.config.needs` says which pairs are refused, but for those in `REFUSED_BY_CONTENT`.
"""

import itertools
import random

from swin.config import needs
from swin.formats import FORMATS

_SHAPE = {"EMBED_DIM": 16, "DEPTHS": [2, 2], "NUM_HEADS": [1, 2], "WINDOW_SIZE": 4}
_EXPERTS = {"MOE_BLOCKS": [[1], [1]], "NUM_EXPERTS": 3, "GROUP_SIZE": 2}
_TEACHER = {"TRAIN.DISTILL.TEACHER": "teacher.pth"}
_HALVES = {"DATA.BATCH_SIZE": 4, "TRAIN.ACCUMULATION_STEPS": 2}
_QUARTERS = {"DATA.BATCH_SIZE": 2, "TRAIN.ACCUMULATION_STEPS": 4}

FEATURES = {
    "task": {
        "classes": {"MODEL.TASK": "classification"},
        "tags": {"MODEL.TASK": "multilabel"},
        "numbers": {"MODEL.TASK": "regression"},
        "simmim": {"MODEL.TASK": "simmim", "DATA.MASK_PATCH_SIZE": 8},
        "masks": {"MODEL.TASK": "segmentation", "MODEL.SEG.CHANNELS": 16, "AUG.ZOOM": [0.8, 1.25]},
    },
    "source": dict.fromkeys(("csv", "folders", "parquet", "webdataset", "dataset"), {}),
    "validation": {"split": {}, "hold-out": {"DATA.VAL_SHARE": 0.25}, "fold": {"DATA.FOLDS": 4}},
    "probe": {name: {"TRAIN.PROBE": name} for name in ("none", "first", "only")},
    "balance": {name: {"TRAIN.BALANCE": name} for name in ("none", "loss", "sampler")},
    "teacher": {
        "none": {},
        "labelled": _TEACHER,
        "unlabelled": {**_TEACHER, "TRAIN.DISTILL.WEIGHT": 1},
    },
    "loss": {"none": {}, "custom": {}},
    "ema": {"none": {}, "on": {"TRAIN.EMA_DECAY": 0.8}},
    "head": {"dense": {}, "sampled": {"MODEL.HEAD.SAMPLED_CLASSES": 8}},
    "resize": {
        "usual": {},
        "pad": {"DATA.RESIZE": "pad"},
        "turned": {"DATA.RESIZE": "squash", "AUG.VFLIP": 0.5, "AUG.ROT90": 0.5, "AUG.ROTATE": 5},
    },
    "calibrate": {"none": {}, "on": {"TEST.CALIBRATE": True}},
    "transform": {"none": {}, "custom": {}},
    "block": {
        "swin": {"MODEL.TYPE": "swin"},
        "mlp": {"MODEL.TYPE": "swin_mlp", "MODEL.SWIN_MLP": _SHAPE},
        "moe": {"MODEL.TYPE": "swin_moe", "MODEL.SWIN_MOE": {**_SHAPE, **_EXPERTS}},
    },
    "stem": {name: {"MODEL.STEM": name} for name in ("patch", "conv")},
    "sizes": {"one": {}, "growing": {"TRAIN.IMG_SIZES": [16, 32, 32]}},
    "start": dict.fromkeys(("none", "checkpoint", "official", "timm", "torchvision", "hf"), {}),
    "export": dict.fromkeys(("official", "timm folder", "torchvision", "hf", "onnx", "int8"), {}),
    "layout": {  # Each has a global batch of 8.
        "alone": {},
        "accumulation": _HALVES,
        "2 ranks": {"DATA.BATCH_SIZE": 4},
        "2 stages": {**_HALVES, "IPU.LAYERS_PER_IPU": "2,2"},
        "sharded": {"DATA.BATCH_SIZE": 4, "TRAIN.SHARD_SIZE": "all"},
        "npu": {"MODEL.DEVICE": "npu", "PRECISION": "float"},
        "ipu": {**_QUARTERS, "MODEL.DEVICE": "ipu", "IPU.LAYERS_PER_IPU": "2,2"},
    },
    "model": {"unmodified": {}, "custom": {}},
}

PLAINEST = {feature: next(iter(values)) for feature, values in FEATURES.items()}

# These pairs are refused for what the data or the weights hold, which no feature declares. Each
# entry is two lists of feature=value, of which every pair is refused, and the message's words.
REFUSED_BY_CONTENT = [
    ("task=numbers", "source=folders", ["MODEL.TASK", "folder"]),
    ("task=masks", "source=webdataset", ["MODEL.TASK", "masks"]),
    ("task=simmim teacher=unlabelled", "validation=fold", ["DATA.FOLDS", "reads none"]),
    ("block=mlp block=moe", "start=timm start=torchvision start=hf", ["not fit", "MODEL.TYPE"]),
    ("probe=only", "transform=custom", ["TRAIN.PROBE", "`transform`"]),
    ("block=moe", "start=official", ["not fit", "MODEL.TYPE"]),
    ("stem=conv", "start=official start=timm start=torchvision start=hf", ["not fit", "STEM"]),
]

# Any two of these work together, but a custom loss cannot weigh pixels.
REFUSED_TRIPLE = {"task": "masks", "balance": "loss", "loss": "custom"}

# The first rows are built around these values, and are the ones that CI runs.
IN_CI = [
    {"task": "classes", "layout": "2 stages", "head": "sampled"},
    {"task": "masks", "layout": "2 ranks"},
    {"task": "tags", "layout": "sharded"},
    {"task": "numbers", "layout": "ipu"},
    {"task": "classes", "layout": "npu"},
    {"task": "masks", "layout": "accumulation"},
    {"task": "classes", "layout": "alone"},
    {"task": "simmim", "layout": "alone"},
]

_ARGUMENTS = {
    ("loss", "custom"): needs.USER_LOSS,
    ("transform", "custom"): needs.USER_TRANSFORM,
    ("model", "custom"): needs.TRAINED_USER_MODEL,
    ("layout", "2 stages"): needs.PIPELINE,
}
# What a format must offer to hold each of these, and the words of the refusal if it does not
_EXPORT_NEEDS = {
    ("block", "mlp"): ("spatial_mlp", "swin_mlp"),
    ("block", "moe"): ("experts", "swin_moe"),
    ("stem", "conv"): ("conv_stem", "MODEL.STEM"),
    ("task", "masks"): ("dense_head", "segmentation"),
}


def declarations_of(feature, value):
    """Return the `needs.Feature`s that one value of a feature turns on."""
    keys = FEATURES[feature][value]
    declared = [
        each.feature(keys[each.key])
        for each in needs.KEY_FEATURES
        if each.key in keys and each.is_on(keys[each.key])
    ]
    if "MODEL.TASK" in keys:
        declared.append(needs.task_feature(keys["MODEL.TASK"]))
    if "MODEL.TYPE" in keys:
        declared.append(needs.block_feature(keys["MODEL.TYPE"], "MODEL.SWIN_MOE" in keys))
    if "MODEL.DEVICE" in keys:
        declared.append(needs.device_feature(keys["MODEL.DEVICE"]))
    if (feature, value) in _ARGUMENTS:
        declared.append(_ARGUMENTS[feature, value])
    return declared


def refused_by_needs():
    """Map each pair whose needs are not met, a frozenset of two (feature, value), to both names."""
    refused = {}
    for pair in all_pairs():
        first, second = (declarations_of(*value) for value in sorted(pair))
        for feature, other, _ in needs.unmet([*first, *second]):
            # The teacher's path is known only once the teacher has been trained.
            names = [one.key if one.key in _TEACHER else one.name for one in (feature, other)]
            refused.setdefault(pair, names)
    return refused


def refused_by_content():
    """Map each pair of `REFUSED_BY_CONTENT` to its message's words."""
    return {
        frozenset(tuple(word.split("=")) for word in pair): words
        for first, second, words in REFUSED_BY_CONTENT
        for pair in itertools.product(first.split(), second.split())
    }


def format_of(export):
    """Return the argument `format` of `swin.export` for a value of "start" or "export"."""
    return export.replace("int8", "onnx").split()[0]


def export_refusals(row, export):
    """Return a word for each part of the row's model that this kind of file cannot hold."""
    if export == "checkpoint":
        return []
    wanted = [_EXPORT_NEEDS[value] for value in row.items() if value in _EXPORT_NEEDS]
    return [word for need, word in wanted if need not in FORMATS[format_of(export)].offers]


def pairs_of(row):
    return {frozenset(pair) for pair in itertools.combinations(row.items(), 2)}


def all_pairs():
    values = [(feature, value) for feature in FEATURES for value in FEATURES[feature]]
    return [frozenset((a, b)) for a, b in itertools.combinations(values, 2) if a[0] != b[0]]


def covering_rows(refused):
    """Return rows of a value for each feature, which together hold every pair not refused."""
    rng = random.Random(0)
    wanted = [pair for pair in all_pairs() if pair not in refused]
    starts = [start.items() for start in IN_CI]
    rows = []
    while wanted:
        missing = set(wanted)
        start = starts.pop(0) if starts else wanted[0]
        candidates = filter(None, (_completed(start, missing, refused, rng) for _ in range(30)))
        rows.append(max(candidates, key=lambda row: len(pairs_of(row) & missing)))
        covered = pairs_of(rows[-1])
        wanted = [pair for pair in wanted if pair not in covered]
    return rows


def _completed(start, missing, refused, rng):
    """Fill a row around some values, greedily and in a random order. Return None at a dead end."""
    row = dict(sorted(start))
    open_features = [name for name in FEATURES if name not in row]
    for feature in rng.sample(open_features, len(open_features)):
        gains = {}
        for value in FEATURES[feature]:
            pairs = {frozenset(((feature, value), other)) for other in row.items()}
            if not pairs & refused:
                gains[value] = len(pairs & missing) + rng.random()
        if not gains:
            return None
        row[feature] = max(gains, key=gains.get)
    if REFUSED_TRIPLE.items() <= row.items():
        return None
    return {feature: row[feature] for feature in FEATURES}
