"""The features that are tried in pairs. A new feature adds a line to `FEATURES`.

A value is a mapping of config keys, or else `runs.py` knows it by name. A pair that cannot work has
a line in `REFUSED`, with words that its message must hold.
"""

import itertools
import random

_SHAPE = {"EMBED_DIM": 16, "DEPTHS": [2, 2], "NUM_HEADS": [1, 2], "WINDOW_SIZE": 4}
_EXPERTS = {"MOE_BLOCKS": [[1], [1]], "NUM_EXPERTS": 3, "GROUP_SIZE": 2}

FEATURES = {
    "task": {
        "classes": {},
        "tags": {"MODEL.TASK": "multilabel"},
        "numbers": {"MODEL.TASK": "regression"},
        "simmim": {"MODEL.TASK": "simmim", "DATA.MASK_PATCH_SIZE": 8},
    },
    "source": dict.fromkeys(("csv", "folders", "parquet", "webdataset", "dataset"), {}),
    "validation": {"split": {}, "hold-out": {"DATA.VAL_SHARE": 0.25}, "fold": {"DATA.FOLDS": 4}},
    "probe": {name: {"TRAIN.PROBE": name} for name in ("none", "first", "only")},
    "balance": {name: {"TRAIN.BALANCE": name} for name in ("none", "loss", "sampler")},
    "teacher": {"none": {}, "labelled": {}, "unlabelled": {"TRAIN.DISTILL.WEIGHT": 1}},
    "loss": {"none": {}, "own": {}},
    "ema": {"none": {}, "on": {"TRAIN.EMA_DECAY": 0.8}},
    "head": {"dense": {}, "sampled": {"MODEL.HEAD.SAMPLED_CLASSES": 8}},
    "resize": {
        "usual": {},
        "pad": {"DATA.RESIZE": "pad"},
        "turned": {"DATA.RESIZE": "squash", "AUG.VFLIP": 0.5, "AUG.ROT90": 0.5, "AUG.ROTATE": 5},
    },
    "calibrate": {"none": {}, "on": {"TEST.CALIBRATE": True}},
    "transform": {"none": {}, "own": {}},
    "block": {
        "swin": {},
        "mlp": {"MODEL.TYPE": "swin_mlp", "MODEL.SWIN_MLP": _SHAPE},
        "moe": {"MODEL.TYPE": "swin_moe", "MODEL.SWIN_MOE": {**_SHAPE, **_EXPERTS}},
    },
    "stem": {name: {"MODEL.STEM": name} for name in ("patch", "conv")},
    "sizes": {"one": {}, "growing": {"TRAIN.IMG_SIZES": [16, 32, 32]}},
    "start": dict.fromkeys(("none", "checkpoint", "official", "timm", "torchvision", "hf"), {}),
    "export": dict.fromkeys(("official", "timm folder", "torchvision", "hf", "onnx", "int8"), {}),
    "layout": dict.fromkeys(
        ("alone", "accumulation", "2 ranks", "2 stages", "sharded", "npu", "ipu"), {}
    ),
    "model": {"stock": {}, "own": {}},
}

# Each entry is two lists of feature=value, of which every pair is refused, and the message's words.
REFUSED = [
    ("task=numbers", "source=folders", ["MODEL.TASK", "folder"]),
    ("task=simmim", "probe=first probe=only", ["TRAIN.PROBE", "simmim"]),
    ("task=numbers task=simmim", "balance=loss balance=sampler", ["TRAIN.BALANCE", "MODEL.TASK"]),
    (
        "task=tags task=numbers task=simmim",
        "teacher=labelled teacher=unlabelled",
        ["TEACHER", "TASK"],
    ),
    ("task=tags task=numbers task=simmim", "head=sampled", ["SAMPLED_CLASSES", "MODEL.TASK"]),
    ("task=simmim", "loss=own", ["`loss`", "simmim"]),
    ("task=simmim", "layout=ipu", ["simmim", "ipu"]),
    ("probe=only", "teacher=labelled teacher=unlabelled", ["TRAIN.PROBE", "TEACHER"]),
    ("probe=first probe=only", "head=sampled", ["TRAIN.PROBE", "SAMPLED_CLASSES"]),
    ("teacher=labelled teacher=unlabelled", "head=sampled", ["TEACHER", "SAMPLED_CLASSES"]),
    ("teacher=labelled teacher=unlabelled", "layout=ipu", ["TEACHER", "ipu"]),
    ("task=simmim teacher=unlabelled", "validation=fold", ["DATA.FOLDS", "reads none"]),
    ("loss=own", "head=sampled", ["`loss`", "SAMPLED_CLASSES"]),
    ("block=mlp block=moe", "start=timm start=torchvision start=hf", ["not fit", "MODEL.TYPE"]),
    ("block=moe", "start=official", ["not fit", "MODEL.TYPE"]),
    ("block=moe", "layout=ipu", ["swin_moe", "ipu"]),
    ("block=moe", "layout=npu", ["swin_moe", "npu"]),
    ("stem=conv", "start=official start=timm start=torchvision start=hf", ["not fit", "STEM"]),
    ("sizes=growing", "task=simmim", ["IMG_SIZES", "simmim"]),
    ("sizes=growing", "probe=only", ["IMG_SIZES", "TRAIN.PROBE"]),
    ("sizes=growing", "block=mlp", ["IMG_SIZES", "swin_mlp"]),
    ("sizes=growing", "layout=npu", ["IMG_SIZES", "npu"]),
    ("sizes=growing", "layout=ipu", ["IMG_SIZES", "ipu"]),
    ("head=sampled", "layout=sharded", ["SAMPLED_CLASSES", "SHARD_SIZE"]),
    ("head=sampled", "layout=ipu", ["SAMPLED_CLASSES", "ipu"]),
    ("model=own", "layout=sharded", ["`model`", "SHARD_SIZE"]),
    ("model=own", "layout=ipu", ["`model`", "ipu"]),
]

# The formats that can hold another kind of block or stem than Swin's
_OURS = ("checkpoint", "onnx", "int8")
FORMATS = {"mlp": (*_OURS, "official"), "moe": _OURS, "conv": _OURS}

PLAINEST = {feature: next(iter(values)) for feature, values in FEATURES.items()}


def refused_pairs():
    """Map each refused pair, a frozenset of two (feature, value), to its message's words."""
    return {
        frozenset(tuple(word.split("=")) for word in pair): words
        for first, second, words in REFUSED
        for pair in itertools.product(first.split(), second.split())
    }


def pairs_of(row):
    return {frozenset(pair) for pair in itertools.combinations(row.items(), 2)}


def all_pairs():
    values = [(feature, value) for feature in FEATURES for value in FEATURES[feature]]
    return [frozenset((a, b)) for a, b in itertools.combinations(values, 2) if a[0] != b[0]]


def covering_rows():
    """Return rows of a value for each feature, which together hold every pair not refused."""
    rng = random.Random(0)
    refused = set(refused_pairs())
    wanted = [pair for pair in all_pairs() if pair not in refused]
    rows = []
    while wanted:
        missing = set(wanted)
        candidates = filter(None, (_completed(wanted[0], missing, refused, rng) for _ in range(30)))
        rows.append(max(candidates, key=lambda row: len(pairs_of(row) & missing)))
        covered = pairs_of(rows[-1])
        wanted = [pair for pair in wanted if pair not in covered]
    return rows


def _completed(pair, missing, refused, rng):
    """Fill a row around one pair, greedily and in a random order. Return None at a dead end."""
    row = dict(sorted(pair))
    for feature in rng.sample([name for name in FEATURES if name not in row], len(FEATURES) - 2):
        gains = {}
        for value in FEATURES[feature]:
            pairs = {frozenset(((feature, value), other)) for other in row.items()}
            if not pairs & refused:
                gains[value] = len(pairs & missing) + rng.random()
        if not gains:
            return None
        row[feature] = max(gains, key=gains.get)
    return {feature: row[feature] for feature in FEATURES}
