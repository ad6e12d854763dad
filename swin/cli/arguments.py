"""Define the commands and their flags. Flags that stand for config keys become `args.opts`."""

from __future__ import annotations

import argparse
import difflib
from typing import Any, NoReturn, Sequence

from swin.errors import InputError
from swin.version import __version__

_WEIGHTS = "a checkpoint or another library's weights: a file, folder, URL or hub name"
_ENSEMBLES = ("eval", "predict")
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

    def key(self, flag: str, key: str, metavar: str, meaning: str) -> None:
        """Add a flag whose value sets a config key."""
        self.add_argument(flag, dest=key, metavar=metavar, help=f"{meaning} ({key})")

    def switch(self, flag: str, key: str, value: bool | str, meaning: str) -> None:
        """Add a flag that takes no value and sets a config key to `value`."""
        self.add_argument(flag, dest=key, action="store_const", const=value, help=meaning)


class _Replaced(argparse.Action):
    """An action that refuses one of Microsoft's flags and names its replacement."""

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
    if hasattr(args, "checkpoint") and args.command not in _ENSEMBLES:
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

    def command(name: str, meaning: str, weights: bool = False, json: bool = True) -> _Parser:
        sub: _Parser = commands.add_parser(name, help=meaning, description=meaning)
        if weights:
            sub.add_argument(
                "--checkpoint",
                required=True,
                action="extend",
                nargs="+" if name == "eval" else 1,  # elsewhere, images may follow it
                metavar="WEIGHTS",
                help=_WEIGHTS + ("; several are an ensemble" if name in _ENSEMBLES else ""),
            )
            sub.add_argument("--cfg", help="a config, for weights that come without one")
            meaning = "replace an existing file, even if swin did not write it"
            sub.add_argument("--overwrite", action="store_true", help=meaning)
        else:
            meaning = "a YAML file, or a shipped config's name (default: quickstart)"
            sub.add_argument("--cfg", default="quickstart", help=meaning)
        sub.add_argument(
            "--opts",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY VALUE",
            help="set config keys",
        )
        if json:
            sub.key("--device", "MODEL.DEVICE", "NAME", "cpu, cuda, npu or ipu")
        if json and name not in ("train", "embed"):
            sub.add_argument(
                "--json", action="store_true", help="print only JSON on standard output"
            )
        sub.set_defaults(json=False, flags=sub.flags)
        return sub

    def batch_flags(sub: _Parser, accumulation: bool = False) -> None:
        sub.key("--batch-size", "DATA.BATCH_SIZE", "N", "images per device in each forward pass")
        if accumulation:
            sub.key("--accumulation-steps", "TRAIN.ACCUMULATION_STEPS", "N", "passes per update")
            sub.switch("--use-checkpoint", "TRAIN.USE_CHECKPOINT", True, "recompute activations")
            meaning = "divide the weights, gradients and optimizer state over all ranks"
            sub.switch("--shard", "TRAIN.SHARD_SIZE", "all", meaning)

    train = command("train", "Train a model, or resume a run.")
    evaluate = command("eval", "Score a model on labelled images.", weights=True)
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
    train.add_argument("--lr", metavar="RATE", help="the peak learning rate, whatever the batch")
    train.key("--img-size", "DATA.IMG_SIZE", "SIZE", "the input size, as 224 or HEIGHTxWIDTH")
    train.key("--optim", "TRAIN.OPTIMIZER.NAME", "NAME", "adamw, sgd, lamb or muon")
    train.add_argument(
        "--folds", type=int, metavar="K", help="cross-validate: K runs, one per fold"
    )
    train.add_argument("--pipeline", action="store_true", help="split the model over the ranks")
    train.add_argument("--max-steps", type=_count, metavar="N", help="save and stop after update N")
    train.add_argument("--profile", action="store_true", help="profile a few steps")
    train.add_argument("--compile-only", action="store_true", help="compile for the IPU, and stop")
    for flag in _REPLACED:
        train.add_argument(flag, nargs="?", action=_Replaced, help=argparse.SUPPRESS)
    evaluate.add_argument("--report", metavar="DIR", help="write report.html and predictions.csv")
    evaluate.add_argument(
        "--by", metavar="COLUMN", help="also score each value of a table's column"
    )
    meaning = "the split to score; with train, the report lists labels that look wrong"
    evaluate.add_argument("--split", choices=("val", "test", "train"), default="val", help=meaning)

    predict = command("predict", "Print a model's predictions for images.", weights=True)
    embed = command("embed", "Write each image's embedding.", weights=True)
    for sub in (predict, embed):
        meaning = "image files, folders of them, or one table that lists them"
        sub.add_argument("images", nargs="+", metavar="PATH", help=meaning)
        batch_flags(sub)
    embed.add_argument("--out", required=True, metavar="FILE.npz", help="the file to write")
    predict.add_argument("--wide", action="store_true", help="make --csv one row per image")
    predict.add_argument("--top-k", type=_count, default=5, metavar="K", help="classes per image")
    meaning = "give no answer for an image whose confidence is below this"
    predict.add_argument("--min-confidence", type=float, default=0, metavar="P", help=meaning)
    for sub in (evaluate, predict):
        sub.add_argument("--tta", action="store_true", help="average with the mirror image")
    predict.add_argument("--csv", metavar="FILE", help="also write the predictions here")
    predict.add_argument("--heatmaps", metavar="DIR", help="write a heat map for each image")
    predict.add_argument("--masks", metavar="DIR", help="write each image's mask")
    predict.add_argument("--probabilities", metavar="DIR", help="write each pixel's probabilities")
    predict.add_argument("--boxes", metavar="DIR", help="draw each image's detected objects")
    predict.add_argument("--coco", metavar="FILE", help="write the objects as COCO's results")

    export = command("export", "Export a model to another library.", weights=True, json=False)
    export.add_argument(
        "--format", required=True, choices=("official", "timm", "torchvision", "hf", "onnx")
    )
    export.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="a file; a folder for hf, and for timm if it has no extension",
    )
    export.add_argument("--int8", action="store_true", help="quantize ONNX linear layers to int8")
    meaning = "put the resizing and the probabilities into the ONNX graph"
    export.add_argument("--end-to-end", action="store_true", help=meaning)
    export.key("--data-path", "DATA.DATA_PATH", "DIR", "images to compare int8 and float32 on")

    data = command("data", "Show what training would read, without training.")
    data.key("--data-path", "DATA.DATA_PATH", "DIR", "the labelled images")
    data.add_argument("--report", metavar="DIR", help="write a page with images of each class")
    data.add_argument("--overwrite", action="store_true", help="also replace files of your own")

    plan = command("plan", "Check a config, and show each device's blocks and memory.")
    plan.key("--pretrained", "MODEL.PRETRAINED", "WEIGHTS", "plan the model of these weights")
    batch_flags(plan, accumulation=True)
    command("check", "Compare the configured device and precision with float32 on the CPU.")

    def plain_command(name: str, meaning: str) -> _Parser:
        sub: _Parser = commands.add_parser(name, help=meaning, description=meaning)
        sub.add_argument("--json", action="store_true", help="print only JSON on standard output")
        sub.set_defaults(opts=[], flags=sub.flags)
        return sub

    compare = plain_command("compare", "Show runs side by side: scores, time, and differing keys.")
    compare.add_argument("runs", nargs="+", metavar="DIR", help="run folders, or folders of them")
    keys = plain_command("keys", "List the config keys that match, with defaults and meanings.")
    for sub in commands.choices.values():
        meaning = "first run this module or file, which registers your blocks and tasks"
        sub.add_argument(
            "--import",
            action="append",
            default=[],
            dest="imports",
            metavar="MODULE_OR_FILE",
            help=meaning,
        )
    keys.add_argument("words", nargs="*", metavar="WORD", help="part of a key, or of its meaning")
    return parser
