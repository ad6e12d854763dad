"""Pictures of coloured rectangles, written as each annotation tool would."""

import json

import numpy as np
from PIL import Image

NAMES = ["roof", "car", "pool"]  # not in sorted order
COLOURS = {"roof": (230, 40, 40), "car": (40, 220, 40), "pool": (40, 60, 240)}
HEIGHT, WIDTH = 48, 80
FORMATS = ["coco", "yolo", "voc", "labelme"]
CONFIG = """
BASE: [detect]
PRINT_FREQ: 1
PRECISION: [float, float]
MODEL:
  NAME: tiny
  PRETRAINED: ''
  DROP_PATH_RATE: 0.1
  SWIN: {EMBED_DIM: 16, DEPTHS: [1, 1, 1], NUM_HEADS: [1, 2, 2], WINDOW_SIZE: 4}
DATA: {IMG_SIZE: [48, 64], RESIZE: pad, BATCH_SIZE: 8, NUM_WORKERS: 0}
TRAIN: {EPOCHS: 1, BASE_LR: 6e-3, LAYER_DECAY: 1}
"""


def scene(number):
    """Return an image and its (name, box) pairs. Every seventh image has none."""
    rng = np.random.default_rng(number)
    pixels = rng.integers(0, 50, (HEIGHT, WIDTH, 3)).astype(np.uint8)
    objects = []
    for half in range(2 if number % 7 else 0):
        name = NAMES[(number + half) % 3]
        width, height = rng.integers(16, 30, 2).tolist()
        left, top = 40 * half + int(rng.integers(40 - width)), int(rng.integers(HEIGHT - height))
        pixels[top : top + height, left : left + width] = COLOURS[name]
        objects.append((name, [left, top, left + width, top + height]))
    return Image.fromarray(pixels), objects


def put(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path, **options)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def corners(box):
    x0, y0, x1, y1 = box
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def coco_of(numbers):
    """Return a COCO file's content, with gaps in its ids and Roboflow's empty parent category."""
    ids = {name: 10 * (n + 1) for n, name in enumerate(NAMES)}
    content = {"images": [], "annotations": [], "info": {}}
    content["categories"] = [{"id": v, "name": k} for k, v in {"things": 0, **ids}.items()]
    for number in numbers:
        image = {"id": 500 - number, "file_name": f"{number}.png"}
        content["images"].append({**image, "height": HEIGHT, "width": WIDTH})
        for name, box in scene(number)[1]:
            size = [box[2] - box[0], box[3] - box[1]]
            entry = {"image_id": image["id"], "category_id": ids[name], "bbox": box[:2] + size}
            entry.update(segmentation=[corners(box)], iscrowd=0, area=size[0] * size[1])
            content["annotations"].append({**entry, "id": len(content["annotations"]) + 1})
    return content


def voc_of(objects, difficult=0):
    tags = ("xmin", "ymin", "xmax", "ymax")
    entries = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>"
        + "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, np.add(box, [1, 1, 0, 0])))
        + "</bndbox></object>"
        for name, box in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>stale.png</filename>{size}{entries}</annotation>"


def write(root, format, train=16, val=8, polygons=False):
    for split, numbers in {"train": range(train), "valid": range(100, 100 + val)}.items():
        for number in numbers:
            image, objects = scene(number)
            folder = {"yolo": f"{split}/images", "voc": "JPEGImages"}.get(format, split)
            put(root / folder / f"{number}.png", image)
            if format == "voc":
                put(root / f"Annotations/{number}.xml", voc_of(objects))
            elif format == "labelme":
                shapes = [
                    {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
                    for name, box in objects
                ]
                put(root / folder / f"{number}.json", {"shapes": shapes, "imagePath": "..\\old"})
            elif format == "yolo" and objects:
                lines = []
                for name, box in objects:
                    x0, y0, x1, y1 = relative = np.divide(box, [WIDTH, HEIGHT] * 2)
                    centred = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
                    values = corners(relative) if polygons else centred
                    lines.append(f"{NAMES.index(name)} " + " ".join(f"{v:.6f}" for v in values))
                put(root / f"{split}/labels/{number}.txt", "\n".join(lines))
        if format == "coco" and numbers:
            put(root / split / "_annotations.coco.json", coco_of(numbers))
        if format == "voc" and numbers:
            put(root / f"ImageSets/Main/{split}.txt", "\n".join(map(str, numbers)))
    if format == "yolo":
        put(root / "data.yaml", f"train: ../train/images\nval: ../valid/images\nnames: {NAMES}\n")
    return root
