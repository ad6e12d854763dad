"""Images of coloured rectangles with their masks, and a tiny config that learns them."""

import numpy as np
from PIL import Image

NAMES = ["ground", "roof", "tree"]
COLOURS = np.array([(40, 40, 40), (220, 60, 40), (50, 200, 90)], np.uint8)
OPTS = {
    "MODEL.PRETRAINED": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.SWIN.EMBED_DIM": 8,
    "MODEL.SWIN.DEPTHS": [2, 1, 1],
    "MODEL.SWIN.NUM_HEADS": [1, 2, 2],
    "MODEL.SWIN.WINDOW_SIZE": 4,
    "MODEL.SEG.CHANNELS": 16,
    "DATA.IMG_SIZE": 32,
    "DATA.BATCH_SIZE": 6,
    "DATA.NUM_WORKERS": 0,
    "TRAIN.EPOCHS": 2,
    "TRAIN.EVAL_FREQ": 1,
    "TRAIN.BASE_LR": 1e-2,
    "AUG.ZOOM": [0.75, 1.5],
    "PRINT_FREQ": 1,
}


def words(opts):
    return [word for pair in {**OPTS, **opts}.items() for word in pair]


def scene(seed, size=None):
    """Return an image and its mask, in which every class occurs."""
    rng = np.random.default_rng(seed)
    height, width = size or (rng.integers(40, 56), rng.integers(57, 72))
    mask = np.zeros((height, width), np.uint8)
    for label in (1, 2):
        top, left = rng.integers(height // 2), (label - 1) * width // 2 + rng.integers(width // 8)
        mask[top : top + height // 2, left : left + width // 3] = label
    noise = rng.integers(-12, 12, (height, width, 3))
    return (COLOURS[mask] + noise).astype(np.uint8), mask


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    image.save(path, **options)


def write_scenes(folder, train=6, val=3):
    for number in range(train + val):
        split = "train" if number < train else "val"
        for kind, values in zip(("images", "masks"), scene(number)):
            save(values, folder / split / kind / f"{number}.png")
    (folder / "classes.txt").write_text("\n".join(NAMES))
    return folder
