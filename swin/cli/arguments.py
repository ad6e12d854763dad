"""Defines the commands and their flags. Flags that stand for config keys become `args.opts`."""

from __future__ import annotations

import argparse
import difflib
from typing import Any, NoReturn, Sequence

from swin.errors import InputError
from swin.version import __version__

_WEIGHTS = "a checkpoint or another library's weights: a file, folder, URL or hub name"
_READ_WEIGHTS = ("eval", "predict", "embed", "export")
_ENSEMBLES = ("eval", "predict")
_WITHOUT_CONFIG = ("compare", "keys")
# These flags of Microsoft's trainer have a replacement here.
_REPLACED = {
    "--eval": "use `swin eval --checkpoint FILE --data-path DIR`",
    "--throughput": "use `--opts DATA.DATASET synthetic --max-steps 30`, which logs images/s",
    "--cache-mode": "archives are read by index, and the operating system caches them",
    "--amp-opt-level": "use `--opts PRECISION half`, bfloat16 or float",
    "--fused_window_process": "MODEL.KERNELS chooses the kernels",
    "--fused_layernorm": "MODEL.KERNELS chooses the kernels",
}
_OF_OTHER_TRAINERS = {
    "--seed": "SEED",
    "--workers": "DATA.NUM_WORKERS",
    "--weight-decay": "TRAIN.WEIGHT_DECAY",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError, and whose flags can set config keys."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def flags(self) -> list[str]:
        shown = (action for action in self._actions if action.help != argparse.SUPPRESS)
        return [flag for action in shown for flag in action.option_strings]

    def option(self, flag: str, metavar: str, meaning: str, **options: Any) -> None:
        """Add a flag that takes a value, or a positional argument. `meaning` is its help text."""
        self.add_argument(flag, metavar=metavar, help=meaning, **options)

    def toggle(self, flag: str, meaning: str) -> None:
        """Add a boolean command-line flag, with `meaning` as its help text."""
        self.add_argument(flag, action="store_true", help=meaning)

    def key(self, flag: str, key: str, metavar: str, meaning: str) -> None:
        """Add a flag whose value overrides the config `key`. `meaning` is its help text."""
        self.option(flag, metavar, f"{meaning} ({key})", dest=key)

    def switch(self, flag: str, key: str, value: bool | str, meaning: str) -> None:
        """Add a valueless flag that sets the config `key` to `value`. `meaning` is its help."""
        self.add_argument(flag, dest=key, action="store_const", const=value, help=meaning)


class _Replaced(argparse.Action):
    """An argparse action that rejects a flag of Microsoft's trainer, and names its replacement."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        raise InputError(f"{flag} is not a flag here: {_REPLACED[flag]}.")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"found {text!r}; it must be a whole number of at least 1")
    return int(text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, raising InputError instead of exiting on a mistake."""
    words = list(arguments)
    if words and words[0].startswith(("--local-rank=", "--local_rank=")):  # put first by a launcher
        words = words[1:]
    args, unknown = _parser().parse_known_args(words)
    if args.command in ("predict", "embed"):  # files may stand on both sides of a flag
        args.images += [word for word in unknown if not word.startswith("-")]
        unknown = [word for word in unknown if word.startswith("-")]
    if unknown:
        raise InputError(
            f"unrecognized arguments: {' '.join(unknown)}. {_hint(unknown[0], args.flags())}"
            f"See `swin {args.command} --help`."
        )
    if args.command in _READ_WEIGHTS and args.command not in _ENSEMBLES:
        if len(args.checkpoint) > 1:
            raise InputError(
                f"`swin {args.command}` takes one --checkpoint; found {len(args.checkpoint)}. "
                "Only `eval` and `predict` take an ensemble."
            )
        (args.checkpoint,) = args.checkpoint
    args.typed = words[1:]
    keys = {key: value for key, value in vars(args).items() if key.isupper() and value is not None}
    if getattr(args, "lr", None) is not None:
        keys.update({"TRAIN.BASE_LR": args.lr, "TRAIN.LR_REFERENCE_BATCH": 0})
    args.opts = [word for pair in keys.items() for word in pair] + args.opts
    return args


def _hint(word: str, flags: Sequence[str]) -> str:
    flag = word.partition("=")[0].replace("_", "-")
    if flag in _OF_OTHER_TRAINERS:
        return f"Use `--opts {_OF_OTHER_TRAINERS[flag]} VALUE`. "
    close = difflib.get_close_matches(flag, flags, 1, cutoff=0.7)
    return f"The nearest flag is {close[0]}. " if close else ""


def _parser() -> _Parser:
    parser = _Parser(prog="swin", description="Train, evaluate and convert Swin Transformers.")
    parser.add_argument("--version", action="version", version=f"swin {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, meaning: str) -> _Parser:
        """Add and return a subcommand's parser, with the shared flags. `meaning` is its help."""
        sub: _Parser = commands.add_parser(name, help=meaning, description=meaning)
        sub.set_defaults(json=False, opts=[], flags=sub.flags)
        if name in _READ_WEIGHTS:
            meaning = _WEIGHTS + ("; several are an ensemble" if name in _ENSEMBLES else "")
            count = "+" if name == "eval" else 1  # Elsewhere, images may follow the weights.
            sub.option(
                "--checkpoint", "WEIGHTS", meaning, required=True, action="extend", nargs=count
            )
            sub.option("--cfg", "CFG", "a config, for weights that come without one")
            sub.toggle("--overwrite", "replace an existing file, even if swin did not write it")
        elif name not in _WITHOUT_CONFIG:
            meaning = "a YAML file, or a shipped config's name (default: quickstart)"
            sub.option("--cfg", "CFG", meaning, default="quickstart")
        if name not in _WITHOUT_CONFIG:
            sub.option("--opts", "KEY VALUE", "set config keys", nargs="+", action="extend")
        if name not in (*_WITHOUT_CONFIG, "export"):
            sub.key("--device", "MODEL.DEVICE", "NAME", "cpu, cuda, npu or ipu")
        if name not in ("train", "embed", "export"):
            sub.toggle("--json", "print only JSON on standard output")
        meaning = "first run this module or file, which registers your blocks and tasks"
        sub.option(
            "--import", "MODULE_OR_FILE", meaning, action="append", default=[], dest="imports"
        )
        return sub

    def batch_flags(sub: _Parser, accumulation: bool = False) -> None:
        sub.key("--batch-size", "DATA.BATCH_SIZE", "N", "images per device in each forward pass")
        if accumulation:
            sub.key("--accumulation-steps", "TRAIN.ACCUMULATION_STEPS", "N", "passes per update")
            sub.switch("--use-checkpoint", "TRAIN.USE_CHECKPOINT", True, "recompute activations")
            meaning = "divide the weights, gradients and optimizer state over all ranks"
            sub.switch("--shard", "TRAIN.SHARD_SIZE", "all", meaning)

    train = command("train", "Train a model, or resume a run.")
    evaluate = command("eval", "Score a model on labelled images.")
    for sub in (train, evaluate):
        sub.key("--data-path", "DATA.DATA_PATH", "DIR", "the labelled images")
        batch_flags(sub, accumulation=sub is train)
        sub.switch("--zip", "DATA.ZIP_MODE", True, "read train.zip and val.zip")
        sub.switch("--disable_amp", "AMP_ENABLE", False, "compute in float32")
        # A launcher passes this flag, but the rank is read from LOCAL_RANK.
        sub.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    train.key("--output", "OUTPUT", "DIR", "the folder for runs; default: output")
    train.key("--tag", "TAG", "NAME", "this run's name; default: default")
    train.key("--pretrained", "MODEL.PRETRAINED", "WEIGHTS", f"start from {_WEIGHTS}")
    train.key("--resume", "MODEL.RESUME", "FILE", "resume from this checkpoint, not the newest")
    train.key("--epochs", "TRAIN.EPOCHS", "N", "epochs to train")
    train.option("--lr", "RATE", "the peak learning rate, whatever the batch")
    train.key("--img-size", "DATA.IMG_SIZE", "SIZE", "the input size, as 224 or HEIGHTxWIDTH")
    train.key("--optim", "TRAIN.OPTIMIZER.NAME", "NAME", "adamw, sgd, lamb or muon")
    train.option("--folds", "K", "cross-validate: K runs, one per fold", type=int)
    train.toggle("--pipeline", "split the model over the ranks")
    train.option("--max-steps", "N", "save and stop after update N", type=_count)
    train.toggle("--profile", "profile a few steps")
    train.toggle("--compile-only", "compile for the IPU, and stop")
    for flag in _REPLACED:
        train.add_argument(flag, nargs="?", action=_Replaced, help=argparse.SUPPRESS)
    evaluate.option("--report", "DIR", "write report.html and predictions.csv")
    evaluate.option("--by", "COLUMN", "also score each value of a table's column")
    meaning = "the split to score; with train, the report lists labels that look wrong"
    evaluate.add_argument("--split", choices=("val", "test", "train"), default="val", help=meaning)

    predict = command("predict", "Print a model's predictions for images.")
    embed = command("embed", "Write each image's embedding.")
    for sub in (predict, embed):
        meaning = "image files, folders of them, or one table that lists them"
        sub.option("images", "PATH", meaning, nargs="+")
        batch_flags(sub)
    embed.option("--out", "FILE.npz", "the file to write", required=True)
    predict.toggle("--wide", "make --csv one row per image")
    predict.option("--top-k", "K", "classes per image", type=_count, default=5)
    meaning = "give no answer for an image whose confidence is below this"
    predict.option("--min-confidence", "P", meaning, type=float, default=0)
    for sub in (evaluate, predict):
        sub.toggle("--tta", "average with the mirror image")
    predict.option("--csv", "FILE", "also write the predictions here")
    predict.option("--heatmaps", "DIR", "write a heat map for each image")
    predict.option("--masks", "DIR", "write each image's mask")
    predict.option("--probabilities", "DIR", "write each pixel's probabilities")
    predict.option("--boxes", "DIR", "draw each image's detected objects")
    predict.option("--coco", "FILE", "write the objects as COCO's results")

    export = command("export", "Export a model to another library.")
    formats = ("official", "timm", "torchvision", "hf", "onnx")
    export.add_argument("--format", required=True, choices=formats)
    meaning = "a file; a folder for hf, and for timm if it has no extension"
    export.option("--out", "PATH", meaning, required=True)
    export.toggle("--int8", "quantize ONNX linear layers to int8")
    export.toggle("--end-to-end", "put the resizing and the probabilities into the ONNX graph")
    export.key("--data-path", "DATA.DATA_PATH", "DIR", "images to compare int8 and float32 on")

    data = command("data", "Show what training would read, without training.")
    data.key("--data-path", "DATA.DATA_PATH", "DIR", "the labelled images")
    data.option("--report", "DIR", "write a page with images of each class")
    data.toggle("--overwrite", "also replace files of your own")

    plan = command("plan", "Check a config, and show each device's blocks and memory.")
    plan.key("--pretrained", "MODEL.PRETRAINED", "WEIGHTS", "plan the model of these weights")
    batch_flags(plan, accumulation=True)
    command("check", "Compare the configured device and precision with float32 on the CPU.")

    compare = command("compare", "Show runs side by side: scores, time, and differing keys.")
    compare.option("runs", "DIR", "run folders, or folders of them", nargs="+")
    keys = command("keys", "List the config keys that match, with defaults and meanings.")
    keys.option("words", "WORD", "part of a key, or of its meaning", nargs="*")
    return parser
