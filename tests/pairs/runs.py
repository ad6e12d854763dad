"""Turns a row of features into a call of `swin.train`, in that row's layout."""

import functools

import torch
import torch.nn.functional as F
from torchvision.transforms import v2

import swin
from tests.pairs import colours
from tests.pairs.features import FEATURES, PLAINEST, export_refusals
from tests.support import Job, npu

# The config names every setting on which the tests rely, so that a new default changes no row.
CONFIG = """
PRINT_FREQ: 1
MODEL:
  NAME: pairs
  DEVICE: cpu
  DROP_PATH_RATE: 0.1
  SWIN: {EMBED_DIM: 16, DEPTHS: [2, 2], NUM_HEADS: [1, 2], WINDOW_SIZE: 4}
DATA: {IMG_SIZE: 32, BATCH_SIZE: 8, NUM_WORKERS: 0, COPIES: keep}
TRAIN: {EPOCHS: 8, EVAL_FREQ: 8, WARMUP_EPOCHS: 0.5, BASE_LR: 6e-3, LR_REFERENCE_BATCH: 0}
AUG: {AUTO_AUGMENT: none, COLOR_JITTER: 0, HFLIP: 0.5, MIXUP: 0, CUTMIX: 0, REPROB: 0}
"""


def three_stages(block):
    """Return the keys of a deeper model for masks, as transformers' UperNet needs three stages."""
    shape = {"EMBED_DIM": 16, "DEPTHS": [2, 1, 1], "NUM_HEADS": [1, 2, 2], "WINDOW_SIZE": 2}
    if block == "moe":
        shape.update(MOE_BLOCKS=[[1], [0], [-1]], NUM_EXPERTS=3, GROUP_SIZE=2)
    return {"MODEL.SWIN" if block == "swin" else f"MODEL.SWIN_{block.upper()}": shape}


def custom_loss(outputs, targets):
    if targets.dtype == torch.int64:
        return F.cross_entropy(outputs, targets, reduction="none")
    return F.smooth_l1_loss(outputs, targets, reduction="none").mean(1)


def custom_loss_for_tags(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(1)


def custom_loss_for_masks(outputs, masks):
    return F.cross_entropy(outputs, masks, reduction="none").mean((1, 2))


_LOSSES = {"tags": custom_loss_for_tags, "masks": custom_loss_for_masks}


def arguments_of(row, folder, weights):
    """Write the row's data, and return the keywords of `swin.train`.

    `weights(task, format, block, stem, for_masks)` returns the path of a model that has learned
    that task.
    """
    task = row["task"]
    labelled_for = None if row["teacher"] == "unlabelled" else task
    opts = {key: v for feature in row for key, v in FEATURES[feature][row[feature]].items()}
    if task == "masks":
        opts.update(three_stages(row["block"]))
    given = {"opts": opts, "output": folder, "pipeline": row["layout"] == "2 stages"}
    given["cfg"] = folder / "pairs.yaml"
    folder.mkdir(exist_ok=True)
    given["cfg"].write_text(CONFIG)

    parts = (
        {"data": "train", "val_data": "val"} if row["validation"] == "split" else {"data": "train"}
    )
    if row["source"] == "dataset":
        given.update({name: colours.Colours(part, labelled_for) for name, part in parts.items()})
    else:
        given["data"] = folder / "data"
        for part in parts.values():
            colours.write(given["data"], row["source"], part, labelled_for)
        if task in ("tags", "numbers") and row["source"] != "folders":
            opts["DATA.LABEL_COLUMNS"] = list(colours.target_of(0, task))

    if row["teacher"] != "none":
        opts["TRAIN.DISTILL.TEACHER"] = weights("classes", "checkpoint")
    if row["loss"] == "custom":
        given["loss"] = _LOSSES.get(task, custom_loss)
    if row["transform"] == "custom":
        given["transform"] = v2.RandomVerticalFlip()
    if row["start"] != "none":
        # If the format cannot hold a part of the model, the weights have the plainest such part.
        parts = {
            name: PLAINEST[name] if export_refusals({name: row[name]}, row["start"]) else row[name]
            for name in ("task", "block", "stem")
        }
        if task == "simmim" and row["start"] != "checkpoint":
            parts["task"] = "classes"
        given["pretrained"] = weights(format=row["start"], for_masks=task == "masks", **parts)
    return given


def model_of(row, given):
    """Return the row's `model`. Only ONNX can hold a change, so for other formats it has none."""
    if row["model"] == "unmodified":
        return None
    task = "one tag" if (row["task"], row["source"]) == ("tags", "folders") else row["task"]
    outputs = {"tags": colours.TAGS, "numbers": colours.NUMBERS, "masks": colours.REGIONS}
    opts = {**given["opts"], "MODEL.NUM_CLASSES": len(outputs.get(task, colours.CLASSES))}
    opts["MODEL.PRETRAINED"] = given.get("pretrained", "")
    torch.manual_seed(0)
    model = swin.build_model(swin.load_config(given["cfg"], opts), "pretrained" in given)
    if row["export"] in ("onnx", "int8"):
        for block in model.blocks():
            block.mlp.act = torch.nn.SiLU()
    return model


def train_here(row, given):
    swin.train(**given, model=model_of(row, given))


def train(row, given):
    """Train in the row's layout, and return the run's folder."""
    call = functools.partial(train_here, row, given)
    if row["layout"] in ("2 ranks", "2 stages", "sharded"):
        Job(ranks=2, main=call).wait().ok()
    elif row["layout"] == "npu":
        Job(main=call, prepare=npu.install).wait().ok()
    else:
        call()
    return given["output"] / "pairs" / "default"
