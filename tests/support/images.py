"""Images of noisy colours, which a tiny model learns in a few updates."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (210, 50, 40)}


def picture(colour, rng, size=(40, 48)):
    pixels = rng.normal(colour, 45, (*size, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels)


def write_classes(folder, count, seed=0, colours=COLOURS):
    """Write `count` images in all, dealt to the classes in turn."""
    rng, names = np.random.default_rng(seed), list(colours)
    for number in range(count):
        name = names[number % len(names)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture(colours[name], rng).save(folder / name / f"{seed}-{number:03}.png")
    return folder


def write_strips(folder, count, seed=0):
    """Write grey strips of 384 x 128, of which every other has a red defect near one end."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.normal(128, 12, (128, 384, 3)).clip(0, 255).astype(np.uint8)
        if number % 2:
            top, left = rng.integers(24, 72), rng.choice([16, 328]) + rng.integers(8)
            pixels[top : top + 32, left : left + 32] = (230, 30, 30)
        path = folder / ("defect" if number % 2 else "good") / f"{seed}-{number:03}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)
    return folder
