"""Declares every config key as a field of a frozen dataclass, with its default and its parser.

The key `TRAIN.OPTIMIZER.NAME` is the field `train.optimizer.name`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, fields
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from swin.config import kinds
from swin.config.kinds import flag, integer, interval, list_of, number, one_of, optional, text
from swin.errors import InputError, some_of
from swin.model.architecture import BLOCKS
from swin.model.drop import CURVES


class Scope(enum.Flag):
    """Flags that say what a config key affects, and whether a resumed run may change its value.

    A key with neither FIXED nor FREE may change on resume only if the user asks for that.
    """

    FIXED = enum.auto()  # a resume cannot change it, as the training state depends on it
    FREE = enum.auto()  # a resume may change it: it affects only rounding, or names the data
    SHAPE = enum.auto()  # the backbone's architecture, which pretrained weights can supply
    COLOURS = enum.auto()  # the pixel values that the model expects
    FRAMING = enum.auto()  # how an image is resized and cropped for the model
    DENSE = enum.auto()  # only a task with an output at each pixel reads it
    LOCAL = enum.auto()  # a path or a setting of one machine, in which ranks may differ
    HOST = enum.auto()  # never a constant of the IPU's program, like LOCAL and FRAMING keys
    ONE_RUN = enum.auto()  # how one run trained, which does not apply to inference with its model


class Key(NamedTuple):
    """The declaration of one config key."""

    default: Any
    kind: kinds.Kind
    meaning: str
    scope: Scope = Scope(0)


def key(*declaration: Any) -> Any:
    """Return a dataclass field that declares a config key. The arguments are those of `Key`."""
    return field(metadata={"key": Key(*declaration)})


def section(keys: type) -> Any:
    """Return a dataclass field for a config section, whose keys the dataclass `keys` declares."""
    return field(metadata={"section": keys})


def _block_name(value: Any) -> str:
    try:
        return one_of(*BLOCKS)(value)
    except ValueError as expected:
        raise ValueError(
            f"{expected}, or a block that your code has registered; run that with --import"
        ) from None


FIXED, FREE, SHAPE, COLOURS, FRAMING, DENSE, LOCAL, HOST, ONE_RUN = Scope

_COUNT = integer(1)
_POSITIVE = number(above=True)
_EPOCHS = number(0, 1e6)
_FRACTION = number(0, 1)
_RATE = number(0, 1, below=True)
_TAG_MEANING = one_of("missing", "absent", "present", **{"": ""})

# fmt: off
_QKV_BIAS = Key(True, flag, "Give queries, keys and values a bias (V2: not keys).", FIXED | SHAPE)
_PRETRAINED_WINDOWS = Key([0, 0, 0, 0], list_of(integer()), "Each stage's window in pre-training; 0 means the current window.", FIXED | SHAPE)


@dataclass(frozen=True)
class SwinMlp:
    """The config keys `MODEL.SWIN_MLP.*`, which the other model types' sections inherit."""

    patch_size: int = key(4, integer(1, 1024), "Side of a patch, in pixels.", FIXED | SHAPE)
    in_chans: int = key(3, integer(1, 1024), "Channels of the input.", FIXED | SHAPE)
    embed_dim: int = key(96, integer(1, 2**14), "Width of the first stage; each later stage doubles it.", FIXED | SHAPE)
    depths: list[int] = key([2, 2, 6, 2], list_of(integer(1, 1000)), "Blocks in each stage.", FIXED | SHAPE)
    num_heads: list[int] = key([3, 6, 12, 24], list_of(_COUNT), "Attention heads in each stage.", FIXED | SHAPE)
    window_size: int = key(7, integer(1, 128), "Side of a window, in tokens. It shrinks to fit a smaller feature map.", FIXED | SHAPE)
    mlp_ratio: float = key(4.0, number(0, 64, above=True), "Hidden width of the MLP, as a multiple of the block's width.", FIXED | SHAPE)
    ape: bool = key(False, flag, "Add a learned absolute position embedding.", FIXED | SHAPE)
    patch_norm: bool = key(True, flag, "Normalize after the patch embedding.", FIXED | SHAPE)


@dataclass(frozen=True)
class Swin(SwinMlp):
    """The config keys `MODEL.SWIN.*` set the sizes of a Swin V1."""

    qkv_bias: bool = key(*_QKV_BIAS)
    qk_scale: float | None = key(None, optional(_POSITIVE), "Scale of the attention scores. Empty: 1 / sqrt(head width).", FIXED | SHAPE)


@dataclass(frozen=True)
class SwinV2(SwinMlp):
    """The config keys `MODEL.SWINV2.*` set the sizes of a Swin V2."""

    qkv_bias: bool = key(*_QKV_BIAS)
    pretrained_window_sizes: list[int] = key(*_PRETRAINED_WINDOWS)
    extra_norm_period: int = key(0, integer(0, 1000), "A norm on the residual stream after every so many blocks of a stage; 0: none.", FIXED | SHAPE)


@dataclass(frozen=True)
class SwinMoe(Swin):
    """The config keys `MODEL.SWIN_MOE.*` set a Swin-MoE's sizes, experts and routing."""

    pretrained_window_sizes: list[int] = key(*_PRETRAINED_WINDOWS)
    mlp_fc2_bias: bool = key(True, flag, "Give the second layer of each MLP and expert a bias.", FIXED | SHAPE)
    init_std: float = key(0.02, number(0, 10, above=True), "Standard deviation of the linear layers' first weights.", SHAPE)
    moe_blocks: list[list[int]] = key([[-1], [-1], [-1], [-1]], kinds.blocks_by_stage, "The blocks of each stage that have experts; -1: none.", FIXED | SHAPE)
    num_experts: int = key(0, integer(0, 4096), "Experts in each such block. Unless you set it, it is read from a `MODEL.NAME` like Microsoft's `..._32expert_...`.", FIXED | SHAPE)
    num_local_experts: int = key(1, integer(-4096, 4096), "Microsoft's number of experts on each rank, which has no effect here.", FREE | SHAPE)
    top_value: int = key(1, _COUNT, "Experts that each token goes to.", SHAPE)
    capacity_factor: float = key(1.25, number(0, 4096), "In training, an expert takes at most this many times its even share of a routing group; 0: no limit.", SHAPE)
    group_size: int = key(1, _COUNT, "Consecutive images that share the experts' capacity and the balancing loss. It must divide `DATA.BATCH_SIZE`.", SHAPE)
    eval_capacity: bool = key(False, flag, "Limit capacity in evaluation too, over each batch, as Microsoft does. A prediction then depends on its batch.", SHAPE)
    use_bpr: bool = key(True, flag, "Batch prioritized routing: a full expert keeps its most probable tokens, not its first.", SHAPE)
    normalize_gate: bool = key(False, flag, "Scale the probabilities of a token's several experts to a sum of 1.", SHAPE)
    gate_noise: float = key(1.0, number(0, 1e3), "In training, the router's logits get normal noise of this deviation / `NUM_EXPERTS`.", SHAPE)
    is_gshard_loss: bool = key(False, flag, "Balance by GShard's loss, instead of the importance and load losses.", SHAPE)
    aux_loss_weight: float = key(0.01, number(0, 1e3), "Weight of the balancing loss.", SHAPE)
    cosine_router: bool = key(False, flag, "Route by cosines instead of a linear map.", FIXED | SHAPE)
    cosine_router_dim: int = key(256, integer(1, 2**14), "Width in which the cosine router compares.", FIXED | SHAPE)
    cosine_router_init_t: float = key(0.5, number(0.01, 100), "First temperature of the cosine router.", SHAPE)
    moe_drop: float = key(0.0, _RATE, "Dropout rate inside the experts.", SHAPE)


@dataclass(frozen=True)
class Head:
    """The config keys `MODEL.HEAD.*` set the classification head."""

    sampled_classes: int = key(0, integer(0, 10_000_000), "Sampled softmax: classes sampled for each update; 0: all.", FIXED)


@dataclass(frozen=True)
class UperNet:
    """The config keys `MODEL.SEG.*` set the UperNet segmentation head and its loss."""

    channels: int = key(64, integer(2, 2**12), "Width of UperNet. The paper's is 512.", FIXED | DENSE)
    aux_channels: int | None = key(None, optional(integer(0, 2**12)), "Width of its auxiliary head; 0: none. Empty: half of `CHANNELS`.", FIXED | DENSE)
    loss: str = key("ce", one_of("ce", "ce_dice"), "`ce`: the paper's cross-entropy, averaged over all pixels. `ce_dice`: cross-entropy over the labelled pixels, plus a Dice loss.", DENSE | ONE_RUN)
    norm: str = key("weight", one_of("weight", "frozen"), "UperNet's norm: standardized `weight`s, or the `frozen` BatchNorm of a published head.", FIXED | DENSE)


@dataclass(frozen=True)
class NormTarget:
    """The config keys `MODEL.SIMMIM.NORM_TARGET.*` set how SimMIM normalizes its target pixels."""

    enable: bool = key(False, flag, "SimMIM: predict each pixel normalized over a patch around it.")
    patch_size: int = key(47, kinds.odd, "SimMIM: side of that patch, in pixels.")


@dataclass(frozen=True)
class SimMIM:
    """The config keys `MODEL.SIMMIM.*` set SimMIM's masked-image pre-training."""

    norm_target: NormTarget = section(NormTarget)


@dataclass(frozen=True)
class Drop:
    """The config keys `MODEL.DROP.*` set stochastic depth."""

    type: str = key("auto", one_of("auto", "npu_drop_path", "layer_dropout"), "`layer_dropout` skips dropped samples; `npu_drop_path` masks them. `auto` skips on a CPU without `TRAIN.COMPILE`, and masks elsewhere.", FREE)
    scale: str = key("linear", one_of(*CURVES), "Curve of the rate over depth: " + ", ".join(f"`{name}`" for name in CURVES) + ".")
    layers: str = key(":", kinds.block_selection, 'Blocks that drop: a slice (`"::2"`) or a list (`"0,4,5"`).')
    unit: str = key("branch", one_of("branch", "block"), "`branch` drops attention and MLP independently; `block` drops them together.")
    rescale: bool = key(True, flag, "Divide kept branches by the keep probability.")


@dataclass(frozen=True)
class Model:
    """The config keys `MODEL.*` set the task, architecture, initial weights and device."""

    type: str = key("swin", _block_name, "The kind of block. `swinv2`, `swin_mlp` and `swin_moe` read the section of their name; `swin` and a name from `swin.register_block` read `MODEL.SWIN.*`.", FIXED | SHAPE)
    task: str = key("classification", kinds.word, "What is learned: `classification`, `multilabel`, `regression`, `segmentation`, `detection`, or `simmim` (pre-training without labels).", FIXED)
    stem: str = key("patch", one_of("patch", "conv"), "`patch`, or `conv`: overlapping convolutions, for training from scratch on little data.", FIXED | SHAPE)
    always_shift: bool = key(False, flag, "Shift even where one window covers the map, and never shrink the window, as dense backbones do. For segmentation the default is True.", FIXED)
    name: str = key("swin_tiny_patch4_window7_224", kinds.folder_name, "Names the folder of this model's runs.", FREE | LOCAL)
    device: str = key("auto", one_of("auto", "cpu", "cuda", "npu", "ipu"), "`cpu`, `cuda`, `npu` or `ipu`. `auto` takes CUDA, else an NPU, else the CPU.", FREE | HOST | ONE_RUN)
    kernels: str = key("auto", one_of("auto", "torch", "plain", "triton"), "`auto`: the fastest path. `triton`: our window attention on CUDA. `torch`: no compiled kernels. `plain`: roll and matmul attention.", FREE)
    pretrained: str = key("", text, "Weights to start from: a file, folder, URL or hub name.", LOCAL | ONE_RUN)
    resume: str = key("", text, "Checkpoint to resume from, instead of the run's newest.", FREE | LOCAL)
    num_classes: int = key(1000, integer(1, 10_000_000), "Number of classes, counted from the data. If you set it, it must agree.", FREE)
    freeze_stages: int = key(0, integer(), "Freeze the stem and this many stages.", FIXED | ONE_RUN)
    label_smoothing: float = key(0.1, _RATE, "Fraction of the target spread over all classes.")
    drop_rate: float = key(0.0, _RATE, "Dropout rate of single activations.")
    drop_path_rate: float = key(0.1, _RATE, "Stochastic depth: the last block's drop rate.")
    drop: Drop = section(Drop)
    head: Head = section(Head)
    seg: UperNet = section(UperNet)
    simmim: SimMIM = section(SimMIM)
    swin: Swin = section(Swin)
    swinv2: SwinV2 = section(SwinV2)
    swin_mlp: SwinMlp = section(SwinMlp)
    swin_moe: SwinMoe = section(SwinMoe)


@dataclass(frozen=True)
class Masks:
    """The config keys `DATA.SEG.*` set how segmentation masks are found and read."""

    masks: str = key("", text, "The masks' folder or glob, relative to the data path. Empty: by convention.", FREE)
    classes: list[str] = key([], kinds.names, "Each class with its values in the masks: `[background=0, myelin=127-130, land=#8429F6]`. Empty: from the data set's own files, or the values found.", FREE)
    ignore: list[str] = key([], kinds.names, "Values or colours that count for nothing; `other` is all that no class names.", FREE)
    run_order: str = key("", optional(one_of("columns", "rows"), ""), "Whether a table's run lengths go down the `columns` or along the `rows`. Empty: columns, for Kaggle's titles.", FREE)
    reduce_zero_label: bool = key(False, flag, "As in ADE20K, ignore 0 and 255, and count the classes from 1.", FREE)


@dataclass(frozen=True)
class Data:
    """The config keys `DATA.*` set where the data is, and how it is split and loaded."""

    dataset: str = key("imagenet", one_of("imagenet", "imagenet22K", "fashion_mnist", "synthetic"), "`imagenet` (any labelled images), `imagenet22K`, `fashion_mnist` or `synthetic` (noise, for timing).", FREE | HOST)
    data_path: str = key("", text, "The data folder.", FREE | LOCAL)
    train: str = key("", text, "The training split: a folder, archive, table or glob, relative to the data path. Empty: by convention.", FREE | LOCAL)
    val: str = key("", text, "The validation split, in the same forms as `DATA.TRAIN`.", FREE | LOCAL)
    image_dirs: list[str] = key([], kinds.names, "Folders in which a table's names are looked up, with or without their extension.", FREE | LOCAL)
    annotations: str = key("", text, "A glob that chooses among annotation files, such as `*.json` or `*/instances_*`. Empty: the one format that the data has.", FREE | HOST)
    image_column: str = key("", text, "The column of a table that names the images.", FREE | HOST)
    label_columns: list[str] = key([], kinds.names, "The column with the label; or several, for one-hot, multi-label or regression targets.", FREE | HOST)
    label_separator: str = key("", text, "The separator between several labels in one cell.", FREE | HOST)
    blank_label: str = key("", _TAG_MEANING, "What an empty tag cell means: `missing`, `absent` or `present`. Empty: as the other cells show.", FREE)
    uncertain_label: str = key("", _TAG_MEANING, "What a tag of -1 beside 0 and 1 means: `missing`, `absent` or `present`.", FREE)
    split_column: str = key("", text, "The column that gives each row's split or fold. `none` ignores such a column.", FREE | HOST)
    val_value: str = key("", text, "Rows with this value in `SPLIT_COLUMN` are the validation split.", FREE | HOST)
    group_column: str = key("", text, "Rows that share a value of this column stay in one split. Empty: the column that names a patient, subject, slide or the like; for masks and boxes, each image's folder. `none` turns that off.", FREE | HOST)
    copies: str = key("group", one_of("group", "keep"), "`group`: copies of an image stay on one side of a hold-out or fold, and a copy of a training image is not scored. `keep`: as published benchmarks count.", HOST)
    encoding: str = key("", kinds.encoding, "Text encoding of tables and class files. Empty: detected.", FREE | HOST)
    pixel_range: list[float] | None = key(None, optional(kinds.value_range), "`[low, high]`: the stored values that mean 0 and 1. Images then reach the model at their full bit depth. Empty: measured on the training images, if they are deep.", COLOURS)
    bands: list[int] = key([], list_of(integer(1, 2**16)), "The bands to read, from 1, in order: `[4, 3, 2]`. Empty: those of the training images.", COLOURS)
    round_to_8_bits: bool = key(False, flag, "Take no range and no bands from the training images. Without `PIXEL_RANGE`, 0 to 65,535 is then rounded to 8 bits, however dark that makes an image.", HOST)
    batch_size: int = key(128, _COUNT, "Images per device and forward pass: the micro-batch.", FREE)
    img_size: int | list[int] = key(224, kinds.size, "Input size: one number, or `[height, width]`.", FIXED | SHAPE)
    zoom: float = key(1.0, number(0.05, 20), "Segmentation in a sliding window: enlarge images by this factor, in training and prediction. Above 1 for thin structures, below it for large ones.", DENSE)
    resize: str = key("", optional(one_of("crop", "squash", "pad", "keep"), ""), "How an image is fitted to `IMG_SIZE`, in training, evaluation, `predict` and exports: `crop`, `squash` or `pad`. Empty: as `TEST.CROP` says, but `squash` if a crop that no config asked for would hide most of a typical training image. `keep` is for end-to-end ONNX files, which set it themselves.", FRAMING)
    interpolation: str = key("bicubic", one_of("bicubic", "bilinear", "nearest", "lanczos", "hamming", "random"), "Resize filter. `random` picks bilinear or bicubic in training and uses bilinear in evaluation.", FRAMING)
    mean: list[float] = key([0.485, 0.456, 0.406], list_of(_FRACTION), "Normalization mean, for pixels from 0 to 1: one value, or one per channel.", COLOURS)
    std: list[float] = key([0.229, 0.224, 0.225], list_of(number(0, 1, above=True)), "Normalization standard deviation: one value, or one per channel.", COLOURS)
    val_share: float = key(0.1, _RATE, "Fraction of each class held out when the data has no validation split. 0 trains on everything, and evaluates nothing.", HOST)
    folds: int = key(0, integer(0, 1000), "Deal the training images into this many folds, and validate on `DATA.FOLD`. `--folds` sets both for each of its runs.", HOST)
    fold: int = key(0, integer(0, 999), "The fold that validates, from 0.", HOST)
    exif_rotate: bool = key(True, flag, "Turn photos upright by their EXIF tag. Off for ImageNet, whose published results ignore it.", HOST)
    reduced_decode: bool = key(True, flag, "In training, decode large JPEGs at 1/2, 1/4 or 1/8, never below the crop's resolution.", HOST)
    max_pixels: int = key(100_000_000, integer(1, 2**40), "A larger image is refused before it is decoded, and counts as unreadable.", HOST)
    max_unreadable: float = key(0.05, _FRACTION, "Stop when more than this fraction of a split is unreadable.", FREE | HOST)
    mask_patch_size: int = key(32, integer(1, 1024), "SimMIM: side of a masked cell, in pixels.")
    mask_ratio: float = key(0.6, number(0, 1, above=True, below=True), "SimMIM: fraction of the cells that are masked.")
    zip_mode: bool = key(False, flag, "Read `train.zip` and `val.zip` even where folders lie beside them.", FREE | LOCAL)
    num_workers: int = key(8, integer(0, 1024), "Loader processes per rank. Unless you set it, it follows the cores: up to 8 on a CPU, and 32 with a GPU or NPU.", FREE | LOCAL | ONE_RUN)
    pin_memory: bool = key(True, flag, "Stage batches in pinned memory on their way to a GPU or NPU.", FREE | LOCAL)
    synthetic_images: int = key(10_000, _COUNT, "Training images in the `synthetic` set; validation has a tenth as many.", HOST)
    seg: Masks = section(Masks)


@dataclass(frozen=True)
class Distill:
    """The config keys `TRAIN.DISTILL.*` set knowledge distillation from a teacher model."""

    teacher: str = key("", text, "Teacher for distillation: any weights that `--checkpoint` takes, or a timm model.", FREE | LOCAL | ONE_RUN)
    weight: float = key(0.5, number(0, 1, above=True), "Weight of the distillation loss. With 1, the images need no labels.", ONE_RUN)
    temperature: float = key(1.0, number(0.01, 100), "Divides both models' logits before they are compared.", ONE_RUN)


@dataclass(frozen=True)
class Scheduler:
    """The config keys `TRAIN.LR_SCHEDULER.*` set the learning rate schedule."""

    name: str = key("cosine", one_of("cosine", "linear", "step", "multistep"), "`cosine`, `linear` (down to a hundredth of the peak), `step` or `multistep`.", HOST)
    warmup_prefix: bool = key(True, flag, "The cosine starts when warm-up ends, rather than at step 0.", HOST)
    decay_epochs: float = key(30.0, number(0, 1e6, above=True), "`step`: epochs between decays.", HOST)
    decay_rate: float = key(0.1, _FRACTION, "`step`: factor of each decay.", HOST)
    multisteps: list[float] = key([], list_of(_EPOCHS), "`multistep`: epochs at which to decay.", HOST)
    gamma: float = key(0.1, _FRACTION, "`multistep`: factor of each decay.", HOST)


@dataclass(frozen=True)
class Optimizer:
    """The config keys `TRAIN.OPTIMIZER.*` set the optimizer and its hyperparameters."""

    name: str = key("adamw", one_of("adamw", "sgd", "lamb", "muon", fused_adam="adamw", fused_lamb="lamb"), "`adamw`, `sgd` (Nesterov), `lamb` or `muon`.", FIXED)
    eps: float = key(1e-8, _POSITIVE, "Epsilon of AdamW and LAMB.")
    betas: list[float] = key([0.9, 0.999], list_of(_RATE, 2), "Betas of AdamW, of LAMB, and of the AdamW that Muon uses outside `MUON_PARTS`.")
    momentum: float = key(0.9, _RATE, "Momentum of SGD and Muon.")
    muon_parts: list[str] = key(["blocks"], list_of(one_of("blocks", "stem", "head")), "What Muon updates: the matrices of the `blocks`, and the hidden convolutions of a conv `stem` or of a segmenter's or detector's `head`.", FIXED)
    rts: bool = key(False, flag, "IPU: shard the optimizer's state over the replicas.", FREE)


@dataclass(frozen=True)
class Train:
    """The config keys `TRAIN.*` set the training recipe and its parallelism."""

    epochs: int = key(300, _COUNT, "Epochs to train, which is also the length of the schedule.", HOST)
    img_sizes: list[Any] = key([], list_of(kinds.size), "Image sizes for equal shares of the updates, ending in `DATA.IMG_SIZE`: `[96, 160, 160, 224]`. Empty: that size throughout.")
    min_steps: int = key(0, integer(), "Add epochs until there are this many updates, unless a later source sets `TRAIN.EPOCHS`.", FREE | HOST)
    eval_freq: int = key(1, integer(), "Evaluate every this many epochs, and at the end. 0: chosen so that evaluation is a small part of the run.", FREE | HOST)
    probe: str = key("none", one_of("none", "first", "only"), "Fit a linear probe on frozen features: `first`, before fine-tuning, or `only`, instead of it.", ONE_RUN)
    balance: str = key("none", one_of("none", "loss", "sampler"), "For imbalanced data: weight rare classes up in the `loss`, or draw them more often with the `sampler`.")
    warmup_epochs: float = key(20.0, _EPOCHS, "Epochs of linear warm-up; may be a fraction.", HOST)
    base_lr: float = key(5e-4, number(), "Peak learning rate, per `LR_REFERENCE_BATCH` images.", HOST)
    warmup_lr: float = key(5e-7, number(), "Learning rate at the start of warm-up, scaled like `BASE_LR`.", HOST)
    min_lr: float = key(5e-6, number(), "Final learning rate of the cosine, scaled like `BASE_LR`.", HOST)
    lr_reference_batch: int = key(512, integer(), "Learning rates scale by global batch / this; 0 turns that off.", HOST)
    weight_decay: float = key(0.05, number(0, 1e3), "Weight decay. It is not applied to biases, norms or position parameters.")
    layer_decay: float = key(1.0, number(0, 1, above=True), "Layer-wise decay: each block's learning rate is this times the next block's.")
    clip_grad: float | None = key(5.0, optional(number()), "Largest gradient norm; 0 turns clipping off.")
    accumulation_steps: int = key(1, _COUNT, "Micro-batches per update.", FREE)
    chunk_size: int = key(0, integer(), "The CPU takes a micro-batch this many images at a time, to save memory. 0: chosen from the model.", FREE)
    shard_size: Any = key(0, kinds.shard_size, "Ranks over which weights, gradients and optimizer state are divided: a number, or `all`, as `--shard` sets. 0: none.", FREE | ONE_RUN)
    use_checkpoint: bool = key(False, flag, "Recompute activations in backward. On the IPU: a recomputation checkpoint in the middle of each stage.", FREE)
    compile: bool = key(False, flag, "Put each block through `torch.compile` (CPU, CUDA).", FREE | ONE_RUN)
    deterministic: bool = key(False, flag, "Make CUDA and the NPU use deterministic kernels. The CPU always does.", FREE | ONE_RUN)
    ema_decay: float = key(0.0, _RATE, "Decay of an EMA of the weights, which is then the model evaluated and saved. 0: none.", HOST)
    best_metric: str = key("", kinds.word, "The metric that selects `best.pth`; the loss breaks a tie. Empty: the task's first metric.", HOST)
    patience: int = key(0, integer(), "Stop after this many evaluations without a new best; 0: never.", FREE | HOST)
    loss_scaling: float | None = key(None, optional(number(2**-32, 2**64)), "Loss scale: fixed on the IPU (empty: 128 for `half`); elsewhere the initial scale for `half` (empty: 65,536).", FREE)
    auto_resume: bool = key(True, flag, "Resume from the run folder's newest checkpoint. False refuses a folder that has one.", FREE | HOST)
    save_steps: int = key(0, integer(), "Also save every this many updates; 0: never.", FREE | HOST)
    save_minutes: float = key(15.0, number(), "Also save when the last save is this old; 0: never.", FREE | HOST)
    keep_checkpoints: int = key(2, integer(), "Earlier checkpoints kept beside `last.pth`.", FREE | HOST)
    max_skipped_steps: int = key(5, _COUNT, "This many non-finite updates in a row end the run.", FREE | HOST)
    distill: Distill = section(Distill)
    lr_scheduler: Scheduler = section(Scheduler)
    optimizer: Optimizer = section(Optimizer)


@dataclass(frozen=True)
class Aug:
    """The config keys `AUG.*` set the augmentation of training images."""

    crop_scale: list[float] = key([0.08, 1.0], interval(number(0, 1, above=True)), "Fraction of the image's area in a random crop. `[1, 1]` turns cropping off, and with it `TEST.CROP`.", HOST)
    crop_ratio: list[float] | None = key(None, optional(interval(number(1e-3, 1e3))), "Range of a random crop's width / height. Empty: 3/4 to 4/3 of that of `IMG_SIZE`, or of the image's own with `DATA.RESIZE` `squash` or `pad`.", HOST)
    zoom: list[float] = key([0.5, 2.0], interval(number(0.05, 20)), "Segmentation and detection: range of the factor by which an image and its labels are scaled before the crop.", DENSE)
    object_crops: float = key(0.0, _FRACTION, "Segmentation: share of the crops that are drawn on a pixel of a random class other than the first.", DENSE)
    shift: int = key(0, integer(0, 1024), "Move the crop by up to this many pixels, filling with black. For small images.", HOST)
    hflip: float = key(0.0, _FRACTION, "Probability of a horizontal flip. The papers' recipes set 0.5.", HOST)
    vflip: float = key(0.0, _FRACTION, "Probability of a vertical flip.", HOST)
    rotate: float = key(0.0, number(0, 180), "Rotate by up to this many degrees either way, filling with the mean colour.", HOST)
    rot90: float = key(0.0, _FRACTION, "Probability of a quarter turn, to the left or the right.", HOST)
    auto_augment: str = key("rand-m9-mstd0.5-inc1", kinds.policy, "A timm RandAugment or AutoAugment policy, or `none`.", HOST)
    color_jitter: float = key(0.4, _FRACTION, "Brightness, contrast and saturation. As in timm, only when `AUTO_AUGMENT` is `none`.", HOST)
    reprob: float = key(0.25, _FRACTION, "Probability of random erasing.", HOST)
    remode: str = key("pixel", one_of("pixel", "rand", "const"), "Erase with noise (`pixel`), one random colour (`rand`) or the mean (`const`).", HOST)
    recount: int = key(1, integer(1, 100), "Rectangles to erase.", HOST)
    mixup: float = key(0.8, number(), "Mixup's alpha; 0 turns it off.")
    cutmix: float = key(1.0, number(), "CutMix's alpha; 0 turns it off.")
    cutmix_minmax: list[float] | None = key(None, optional(interval(_FRACTION)), "Range of the CutMix box's sides, as fractions of the image. Overrides alpha.")
    mixup_prob: float = key(1.0, _FRACTION, "Probability of mixing at all.")
    mixup_switch_prob: float = key(0.5, _FRACTION, "Probability of CutMix when both are on.")
    mixup_mode: str = key("batch", one_of("batch", "pair", "elem"), "One draw per global `batch`, per `pair` or per `elem`.")


@dataclass(frozen=True)
class Test:
    """The config keys `TEST.*` set how images are evaluated and predicted."""

    calibrate: bool = key(False, flag, "Fit one temperature on the validation images, and store it. It applies to the probabilities of classes and tags.", HOST)
    sliding_window: bool = key(False, flag, "Segmentation: predict each image in overlapping crops of `IMG_SIZE`, at `DATA.ZOOM` times its own scale.", DENSE)
    blend: bool = key(True, flag, "Segmentation: blend overlapping windows. False gives each pixel to the nearest window.", DENSE)
    mask_files: str = key("values", one_of("values", "indices"), "What `predict --masks` writes: the `values` of the training masks, as a GeoTIFF for a GeoTIFF; or a PNG of class `indices`.", DENSE)
    crop: bool = key(True, flag, "Where `DATA.RESIZE` is empty: evaluate on a centre crop. False, or a size of 32 or less, squashes the whole image.", FRAMING)
    crop_pct: float = key(0.875, number(0.1, 1), "Fraction of the shorter side inside the centre crop.", FRAMING)
    crop_squash: bool = key(False, flag, "Resize both sides before the centre crop, as DeiT's image processor does, so that `CROP_PCT` is the fraction of each.", FRAMING)
    crop_rounding: str = key("even", one_of("even", "down"), "How the centre crop's offset is rounded: to `even`, as by Microsoft, timm and torchvision, or `down`, as by transformers.", FRAMING)


@dataclass(frozen=True)
class Ipu:
    """The config keys `IPU.*` set the pipeline split and the options of Graphcore's IPU."""

    layers_per_ipu: Any = key([], kinds.split, "Blocks per device, or `auto`. Also the split of `--pipeline`. Empty: one device.", FREE)
    ipus: int = key(0, integer(0, 1024), "Number of devices for an `auto` split. With a list it must be 0 or the list's length.", FREE)
    memory_limit_mb: float = key(0.0, number(), "Estimated memory that `auto` may put on one device; 0: no limit.", FREE)
    mapping_for_21k: bool = key(False, flag, "Put the head on the last device, and cut the first block of the device before it in two.", FREE)
    num_localreplica: int = key(1, _COUNT, "Data-parallel replicas of the pipeline. On other devices, gradient accumulation makes up for replicas that have no ranks.", FREE)
    gradient_accumulation_steps: int = key(1, _COUNT, "An alias of `TRAIN.ACCUMULATION_STEPS`; the later source wins.", FREE)
    device_iterations: int = key(1, _COUNT, "Updates per call to the IPU, at one learning rate.", FREE)
    amp: float = key(0.12, number(0, 1, above=True), "Available memory proportion: each IPU's share for temporaries.", FREE)
    stochastic_rounding: bool = key(True, flag, "Round half-precision results stochastically in training.", FREE)
    partials: str = key("auto", one_of("auto", "float", "half"), "Type of partial sums in matmuls. `auto`: that of the weights.", FREE)
    version: int = key(2, integer(1, 99), "What `--compile-only` builds for: 2 for Mk2 and Bow, 21 for the C600.", FREE | HOST)
    executable_cache: str = key("auto", text, "Folder for compiled executables. `auto`: in the user's cache folder. Empty: none.", FREE | HOST)


@dataclass(frozen=True, eq=False)
class Keys:
    """The root of the config schema: its top-level keys, and its sections such as `DATA`."""

    output: str = key("output", text, "Runs go to `OUTPUT/MODEL.NAME/TAG`.", FREE | LOCAL)
    tag: str = key("default", kinds.folder_name, "Name of this run.", FREE | LOCAL)
    seed: int = key(0, integer(0, 2**32 - 1), "Seeds the initial weights, the data order, augmentation and drop masks.", HOST)
    print_freq: int = key(10, _COUNT, "Log every this many updates.", FREE | HOST)
    save_freq: int = key(1, _COUNT, "Write `last.pth` every this many epochs.", FREE | HOST)
    trackers: list[str] = key([], list_of(one_of("mlflow", "wandb")), "Experiment trackers that get the config and the metrics: `mlflow`, `wandb`.", FREE | LOCAL)
    precision: list[str] = key([], kinds.precision, "`[compute, weights]` from `float`, `bfloat16`, `half`, `int16`. Empty: the device's default.", FREE | HOST | ONE_RUN)
    amp_enable: bool = key(True, flag, "False makes an empty `PRECISION` mean `[float, float]`.", FREE | HOST | ONE_RUN)
    data: Data = section(Data)
    model: Model = section(Model)
    train: Train = section(Train)
    aug: Aug = section(Aug)
    test: Test = section(Test)
    ipu: Ipu = section(Ipu)


# These are other trainers' keys for features that we lack. Each has the values that are safe to
# ignore, and what to do instead. A name also covers the keys beneath it.
LACKING: dict[str, tuple[tuple[str, ...], str]] = {
    "DATA.CACHE_MODE": (("no", "false"), "archives are read by index, and the operating system caches them"),
    "TRAIN.MOE.SAVE_MASTER": (("true", "false"), "a checkpoint is always one file"),
    "TRAIN.START_EPOCH": (("0",), "a run takes its position from the checkpoint; use --resume"),
    "TEST.SEQUENTIAL": (("true", "false"), "evaluation always counts each image once, in order"),
    "TEST.SHUFFLE": (("true", "false"), "evaluation always counts each image once, in order"),
    "TRAIN.EARLY_STOPPING": ((), "set TRAIN.PATIENCE"),
    **dict.fromkeys(("WANDB", "MLFLOW"), ((), "set TRACKERS, or feed another tracker from a callback of `swin.train`")),
    "ENABLE_AMP": (("false",), "set PRECISION"),
    "AMP_OPT_LEVEL": (("",), "set PRECISION"),
    "EVAL_MODE": (("false",), "use `swin eval`"),
    "THROUGHPUT_MODE": (("false",), "train with DATA.DATASET synthetic, which logs images/s"),
    "LOCAL_RANK": (("0",), "the rank comes from torchrun"),
    "FUSED_WINDOW_PROCESS": (("false",), "MODEL.KERNELS chooses the kernels"),
    "FUSED_LAYERNORM": (("false",), "MODEL.KERNELS chooses the kernels"),
}
# fmt: on


def _declared(keys: type, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for each in fields(keys):
        name = prefix + each.name.upper()
        if "section" in each.metadata:
            yield from _declared(each.metadata["section"], f"{name}.")
        else:
            yield name, each.metadata["key"]


KEYS = dict(_declared(Keys))
DEFAULTS = {name: declared.default for name, declared in KEYS.items()}


def keys_in(scope: Scope) -> list[str]:
    """Return the names of the keys that have any of the flags in `scope`."""
    return [name for name, declared in KEYS.items() if declared.scope & scope]


def field_values(keys: type, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return keyword arguments for `keys`, a config section's dataclass, with subsections built.

    `values` maps full dotted key names to values. `prefix` is the section's path, such as `TRAIN.`.
    """
    arguments = {}
    for each in fields(keys):
        name = prefix + each.name.upper()
        if inner := each.metadata.get("section"):
            arguments[each.name] = inner(**field_values(inner, values, f"{name}."))
        else:
            arguments[each.name] = values[name]
    return arguments


def find_keys(words: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Search the config keys, and return the default and help text of each match, by key name.

    A key matches if its name or help text contains all `words`. Matches by name alone come first.
    """

    def matches(description: str) -> bool:
        plain = description.lower().replace("-", "_")
        return all(word.lower().replace("-", "_") in plain for word in words)

    names = [name for name, declared in KEYS.items() if matches(f"{name} {declared.meaning}")]
    if not names:
        raise InputError(f"No config key matches {some_of(words)}. `swin keys` lists them all.")
    names.sort(key=lambda name: not matches(name))
    return {name: {"default": KEYS[name].default, "meaning": KEYS[name].meaning} for name in names}
