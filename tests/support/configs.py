"""The tiny config that most tests train, and common overrides of it."""

# With drop path, the whole augmentation, mixup and clipping. 48 images make four updates an epoch.
TINY = """
PRINT_FREQ: 1
MODEL:
  NAME: tiny
  DEVICE: cpu
  DROP_PATH_RATE: 0.3
  SWIN: {EMBED_DIM: 8, DEPTHS: [2, 2, 2], NUM_HEADS: [1, 2, 2], WINDOW_SIZE: 4}
DATA: {IMG_SIZE: 32, BATCH_SIZE: 12, NUM_WORKERS: 0}
TRAIN: {EPOCHS: 2, WARMUP_EPOCHS: 0.5, BASE_LR: 5e-3, LR_REFERENCE_BATCH: 0, CLIP_GRAD: 0.5}
AUG: {HFLIP: 0.5}
"""
MUON_ON_THE_STEM = ["MODEL.STEM", "conv", "TRAIN.OPTIMIZER.MUON_PARTS", "blocks,stem"]
V2 = [
    *("MODEL.TYPE", "swinv2", "MODEL.SWINV2.EMBED_DIM", 8, "MODEL.SWINV2.DEPTHS", "2,2,2"),
    *("MODEL.SWINV2.NUM_HEADS", "1,2,2", "MODEL.SWINV2.WINDOW_SIZE", 4),
]
SGD = ["TRAIN.OPTIMIZER.NAME", "sgd", "TRAIN.BASE_LR", 0.1]


def changed(opts, changes):
    """Return the KEY VALUE list `opts` with the mapping `changes` applied."""
    values = {**dict(zip(opts[::2], opts[1::2])), **changes}
    return [word for pair in values.items() for word in pair]


def tiny_as(model_type, **keys):
    """Return the opts that give the tiny config that type of block, with keys of its section."""
    shape = {"EMBED_DIM": 8, "DEPTHS": "2,2,2", "NUM_HEADS": "1,2,2", "WINDOW_SIZE": 4, **keys}
    named = {f"MODEL.{model_type.upper()}.{key}": value for key, value in shape.items()}
    return changed(["MODEL.TYPE", model_type], named)
