"""Declare every config key: its default, parser and meaning, and whether a resume may change it."""

from __future__ import annotations

from typing import Any, NamedTuple

from swin.config import kinds
from swin.config.kinds import flag, integer, interval, list_of, number, one_of, optional, text
from swin.model.architecture import BLOCKS
from swin.model.drop import CURVES

FIXED = "fixed"  # a resumed run cannot change it, as the training state depends on it
DELIBERATE = "deliberate"  # changing it makes a different run, so it needs an explicit --resume
FREE = "free"  # it changes at most the rounding, or a resume compares its effect instead


class Key(NamedTuple):
    """The declaration of one config key."""

    default: Any
    kind: kinds.Kind
    meaning: str
    on_resume: str = DELIBERATE


def _block_name(value: Any) -> str:
    try:
        return one_of(*BLOCKS)(value)
    except ValueError as expected:
        raise ValueError(f"{expected}, or a name given to swin.register_block before") from None


_COUNT = integer(1)
_POSITIVE = number(above=True)
_EPOCHS = number(0, 1e6)
_FRACTION = number(0, 1)
_RATE = number(0, 1, below=True)
_TAG_MEANING = one_of("missing", "absent", "present", **{"": ""})

# fmt: off
_SHAPE = {
    "PATCH_SIZE": Key(4, integer(1, 1024), "Side of a patch, in pixels.", FIXED),
    "IN_CHANS": Key(3, integer(1, 1024), "Channels of the input.", FIXED),
    "EMBED_DIM": Key(96, integer(1, 2**14), "Width of the first stage; each later stage doubles it.", FIXED),
    "DEPTHS": Key([2, 2, 6, 2], list_of(integer(1, 1000)), "Blocks in each stage.", FIXED),
    "NUM_HEADS": Key([3, 6, 12, 24], list_of(_COUNT), "Attention heads in each stage.", FIXED),
    "WINDOW_SIZE": Key(7, integer(1, 128), "Side of a window, in tokens. It shrinks to fit a smaller feature map.", FIXED),
    "MLP_RATIO": Key(4.0, number(0, 64, above=True), "Hidden width of the MLP, as a multiple of the block's width.", FIXED),
    "QKV_BIAS": Key(True, flag, "Give queries, keys and values a bias (V2: not keys).", FIXED),
    "APE": Key(False, flag, "Add a learned absolute position embedding.", FIXED),
    "PATCH_NORM": Key(True, flag, "Normalize after the patch embedding.", FIXED),
}
_QK_SCALE = Key(None, optional(_POSITIVE), "Scale of the attention scores. Empty: 1 / sqrt(head width).", FIXED)
_PRETRAINED_WINDOWS = Key([0, 0, 0, 0], list_of(integer()), "Each stage's window in pre-training; 0 means the current window.", FIXED)
_MOE = {
    **_SHAPE,
    "QK_SCALE": _QK_SCALE,
    "PRETRAINED_WINDOW_SIZES": _PRETRAINED_WINDOWS,
    "MLP_FC2_BIAS": Key(True, flag, "Give the second layer of each MLP and expert a bias.", FIXED),
    "INIT_STD": Key(0.02, number(0, 10, above=True), "Standard deviation of the linear layers' first weights."),
    "MOE_BLOCKS": Key([[-1], [-1], [-1], [-1]], kinds.blocks_by_stage, "The blocks of each stage that have experts; -1: none.", FIXED),
    "NUM_EXPERTS": Key(0, integer(0, 4096), "Experts in each such block. Unless you set it, it is read from a `MODEL.NAME` like Microsoft's `..._32expert_...`.", FIXED),
    "NUM_LOCAL_EXPERTS": Key(1, integer(-4096, 4096), "Microsoft's number of experts on each rank, which has no effect here.", FREE),
    "TOP_VALUE": Key(1, _COUNT, "Experts that each token goes to."),
    "CAPACITY_FACTOR": Key(1.25, number(0, 4096), "In training, an expert takes at most this many times its even share of a routing group; 0: no limit."),
    "GROUP_SIZE": Key(1, _COUNT, "Consecutive images that share the experts' capacity and the balancing loss. It must divide `DATA.BATCH_SIZE`."),
    "EVAL_CAPACITY": Key(False, flag, "Limit capacity in evaluation too, over each batch, as Microsoft does. A prediction then depends on its batch."),
    "USE_BPR": Key(True, flag, "Batch prioritized routing: a full expert keeps its most probable tokens, not its first."),
    "NORMALIZE_GATE": Key(False, flag, "Scale the probabilities of a token's several experts to a sum of 1."),
    "GATE_NOISE": Key(1.0, number(0, 1e3), "In training, the router's logits get normal noise of this deviation / `NUM_EXPERTS`."),
    "IS_GSHARD_LOSS": Key(False, flag, "Balance by GShard's loss, instead of the importance and load losses."),
    "AUX_LOSS_WEIGHT": Key(0.01, number(0, 1e3), "Weight of the balancing loss."),
    "COSINE_ROUTER": Key(False, flag, "Route by cosines instead of a linear map.", FIXED),
    "COSINE_ROUTER_DIM": Key(256, integer(1, 2**14), "Width in which the cosine router compares.", FIXED),
    "COSINE_ROUTER_INIT_T": Key(0.5, number(0.01, 100), "First temperature of the cosine router."),
    "MOE_DROP": Key(0.0, _RATE, "Dropout rate inside the experts."),
}

KEYS: dict[str, Key] = {
    "OUTPUT": Key("output", text, "Runs go to `OUTPUT/MODEL.NAME/TAG`.", FREE),
    "TAG": Key("default", kinds.folder_name, "Name of this run.", FREE),
    "SEED": Key(0, integer(0, 2**32 - 1), "Seeds the initial weights, the data order, augmentation and drop masks."),
    "PRINT_FREQ": Key(10, _COUNT, "Log every this many updates.", FREE),
    "SAVE_FREQ": Key(1, _COUNT, "Write `last.pth` every this many epochs.", FREE),
    "TRACKERS": Key([], list_of(one_of("mlflow", "wandb")), "Experiment trackers that get the config and the metrics: `mlflow`, `wandb`.", FREE),
    "PRECISION": Key([], kinds.precision, "`[compute, weights]` from `float`, `bfloat16`, `half`, `int16`. Empty: the device's default.", FREE),
    "AMP_ENABLE": Key(True, flag, "False makes an empty `PRECISION` mean `[float, float]`.", FREE),

    "DATA.DATASET": Key("imagenet", one_of("imagenet", "imagenet22K", "fashion_mnist", "synthetic"), "`imagenet` (any labelled images), `imagenet22K`, `fashion_mnist` or `synthetic` (noise, for timing).", FREE),
    "DATA.DATA_PATH": Key("", text, "The data folder.", FREE),
    "DATA.TRAIN": Key("", text, "The training split: a folder, archive, table or glob, relative to the data path. Empty: by convention.", FREE),
    "DATA.VAL": Key("", text, "The validation split, in the same forms as `DATA.TRAIN`.", FREE),
    "DATA.IMAGE_DIRS": Key([], kinds.names, "Folders in which a table's names are looked up, with or without their extension.", FREE),
    "DATA.IMAGE_COLUMN": Key("", text, "The column of a table that names the images.", FREE),
    "DATA.LABEL_COLUMNS": Key([], kinds.names, "The column with the label; or several, for one-hot, multi-label or regression targets.", FREE),
    "DATA.LABEL_SEPARATOR": Key("", text, "The separator between several labels in one cell.", FREE),
    "DATA.BLANK_LABEL": Key("", _TAG_MEANING, "What an empty tag cell means: `missing`, `absent` or `present`. Empty: as the other cells show.", FREE),
    "DATA.UNCERTAIN_LABEL": Key("", _TAG_MEANING, "What a tag of -1 beside 0 and 1 means: `missing`, `absent` or `present`.", FREE),
    "DATA.SPLIT_COLUMN": Key("", text, "The column that gives each row's split or fold.", FREE),
    "DATA.VAL_VALUE": Key("", text, "Rows with this value in `SPLIT_COLUMN` are the validation split.", FREE),
    "DATA.GROUP_COLUMN": Key("", text, "Rows that share a value of this column (a patient, a scene) stay in one split when validation data is held out.", FREE),
    "DATA.ENCODING": Key("", kinds.encoding, "Text encoding of tables and class files. Empty: detected.", FREE),
    "DATA.SEG.MASKS": Key("", text, "The masks' folder or glob, relative to the data path. Empty: by convention.", FREE),
    "DATA.SEG.CLASSES": Key([], kinds.names, "Each class with its values in the masks: `[background=0, myelin=127-130, land=#8429F6]`. Empty: from the data set's own files, or the values found.", FREE),
    "DATA.SEG.IGNORE": Key([], kinds.names, "Values or colours that count for nothing; `other` is all that no class names.", FREE),
    "DATA.SEG.REDUCE_ZERO_LABEL": Key(False, flag, "As in ADE20K, ignore 0 and 255, and count the classes from 1.", FREE),
    "DATA.PIXEL_RANGE": Key(None, optional(kinds.value_range), "`[low, high]`: the stored values that mean 0 and 1. Images then reach the model at their full bit depth."),
    "DATA.BATCH_SIZE": Key(128, _COUNT, "Images per device and forward pass: the micro-batch.", FREE),
    "DATA.IMG_SIZE": Key(224, kinds.size, "Input size: one number, or `[height, width]`.", FIXED),
    "DATA.ZOOM": Key(1.0, number(0.05, 20), "Segmentation in a sliding window: enlarge images by this factor, in training and prediction. Above 1 for thin structures, below it for large ones."),
    "DATA.RESIZE": Key("", kinds.or_empty(one_of("crop", "squash", "pad")), "How an image is fitted to `IMG_SIZE`, in training, evaluation, `predict` and exports: `crop`, `squash` or `pad`. Empty: as `TEST.CROP` says."),
    "DATA.INTERPOLATION": Key("bicubic", one_of("bicubic", "bilinear", "nearest", "lanczos", "hamming", "random"), "Resize filter. `random` picks bilinear or bicubic in training and uses bilinear in evaluation."),
    "DATA.MEAN": Key([0.485, 0.456, 0.406], list_of(_FRACTION), "Normalization mean, for pixels from 0 to 1: one value, or one per channel."),
    "DATA.STD": Key([0.229, 0.224, 0.225], list_of(number(0, 1, above=True)), "Normalization standard deviation: one value, or one per channel."),
    "DATA.VAL_SHARE": Key(0.1, _RATE, "Fraction of each class held out when the data has no validation split. 0 trains on everything, and evaluates nothing."),
    "DATA.FOLDS": Key(0, integer(0, 1000), "Deal the training images into this many folds, and validate on `DATA.FOLD`. `--folds` sets both for each of its runs."),
    "DATA.FOLD": Key(0, integer(0, 999), "The fold that validates, from 0."),
    "DATA.EXIF_ROTATE": Key(True, flag, "Turn photos upright by their EXIF tag. Off for ImageNet, whose published results ignore it."),
    "DATA.REDUCED_DECODE": Key(True, flag, "In training, decode large JPEGs at 1/2, 1/4 or 1/8, never below the crop's resolution."),
    "DATA.MAX_PIXELS": Key(100_000_000, integer(1, 2**40), "A larger image is refused before it is decoded, and counts as unreadable."),
    "DATA.MAX_UNREADABLE": Key(0.05, _FRACTION, "Stop when more than this fraction of a split is unreadable.", FREE),
    "DATA.MASK_PATCH_SIZE": Key(32, integer(1, 1024), "SimMIM: side of a masked cell, in pixels."),
    "DATA.MASK_RATIO": Key(0.6, number(0, 1, above=True, below=True), "SimMIM: fraction of the cells that are masked."),
    "DATA.ZIP_MODE": Key(False, flag, "Read `train.zip` and `val.zip` even where folders lie beside them.", FREE),
    "DATA.NUM_WORKERS": Key(8, integer(0, 1024), "Loader processes per rank. Unless you set it, it follows the cores: up to 8 on a CPU, and 32 with a GPU or NPU.", FREE),
    "DATA.PIN_MEMORY": Key(True, flag, "Stage batches in pinned memory on their way to a GPU or NPU.", FREE),
    "DATA.SYNTHETIC_IMAGES": Key(10_000, _COUNT, "Training images in the `synthetic` set; validation has a tenth as many."),

    "MODEL.TYPE": Key("swin", _block_name, "The kind of block. `swinv2`, `swin_mlp` and `swin_moe` read the section of their name; `swin` and a name from `swin.register_block` read `MODEL.SWIN.*`.", FIXED),
    "MODEL.TASK": Key("classification", kinds.word, "What is learned: `classification`, `multilabel`, `regression`, `segmentation`, or `simmim` (pre-training without labels).", FIXED),
    "MODEL.STEM": Key("patch", one_of("patch", "conv"), "`patch`, or `conv`: overlapping convolutions, for training from scratch on little data.", FIXED),
    "MODEL.ALWAYS_SHIFT": Key(False, flag, "Shift even where one window covers the map, and never shrink the window, as dense backbones do. For segmentation the default is True.", FIXED),
    "MODEL.NAME": Key("swin_tiny_patch4_window7_224", kinds.folder_name, "Names the folder of this model's runs.", FREE),
    "MODEL.DEVICE": Key("auto", one_of("auto", "cpu", "cuda", "npu", "ipu"), "`cpu`, `cuda`, `npu` or `ipu`. `auto` takes CUDA, else an NPU, else the CPU.", FREE),
    "MODEL.KERNELS": Key("auto", one_of("auto", "torch", "plain", "triton"), "`auto`: the fastest path. `triton`: our window attention on CUDA. `torch`: no compiled kernels. `plain`: roll and matmul attention.", FREE),
    "MODEL.PRETRAINED": Key("", text, "Weights to start from: a file, folder, URL or hub name."),
    "MODEL.RESUME": Key("", text, "Checkpoint to resume from, instead of the run's newest.", FREE),
    "MODEL.NUM_CLASSES": Key(1000, integer(1, 10_000_000), "Number of classes, counted from the data. If you set it, it must agree.", FREE),
    "MODEL.HEAD.SAMPLED_CLASSES": Key(0, integer(0, 10_000_000), "Sampled softmax: classes sampled for each update; 0: all.", FIXED),
    "MODEL.SEG.CHANNELS": Key(64, integer(2, 2**12), "Width of UperNet. The paper's is 512.", FIXED),
    "MODEL.SEG.AUX_CHANNELS": Key(None, optional(integer(0, 2**12)), "Width of its auxiliary head; 0: none. Empty: half of `CHANNELS`.", FIXED),
    "MODEL.SEG.NORM": Key("weight", one_of("weight", "frozen"), "UperNet's norm: standardized `weight`s, or the `frozen` BatchNorm of a published head.", FIXED),
    "MODEL.SIMMIM.NORM_TARGET.ENABLE": Key(False, flag, "SimMIM: predict each pixel normalized over a patch around it."),
    "MODEL.SIMMIM.NORM_TARGET.PATCH_SIZE": Key(47, kinds.odd, "SimMIM: side of that patch, in pixels."),
    "MODEL.FREEZE_STAGES": Key(0, integer(), "Freeze the stem and this many stages.", FIXED),
    "MODEL.LABEL_SMOOTHING": Key(0.1, _RATE, "Fraction of the target spread over all classes."),
    "MODEL.DROP_RATE": Key(0.0, _RATE, "Dropout rate of single activations."),
    "MODEL.DROP_PATH_RATE": Key(0.1, _RATE, "Stochastic depth: the last block's drop rate."),
    "MODEL.DROP.TYPE": Key("auto", one_of("auto", "npu_drop_path", "layer_dropout"), "`layer_dropout` skips dropped samples; `npu_drop_path` masks them. `auto` skips on a CPU without `TRAIN.COMPILE`, and masks elsewhere.", FREE),
    "MODEL.DROP.SCALE": Key("linear", one_of(*CURVES), "Curve of the rate over depth: " + ", ".join(f"`{name}`" for name in CURVES) + "."),
    "MODEL.DROP.LAYERS": Key(":", kinds.block_selection, 'Blocks that drop: a slice (`"::2"`) or a list (`"0,4,5"`).'),
    "MODEL.DROP.UNIT": Key("branch", one_of("branch", "block"), "`branch` drops attention and MLP independently; `block` drops them together."),
    "MODEL.DROP.RESCALE": Key(True, flag, "Divide kept branches by the keep probability."),
    **{f"MODEL.SWIN.{name}": key for name, key in _SHAPE.items()},
    "MODEL.SWIN.QK_SCALE": _QK_SCALE,
    **{f"MODEL.SWINV2.{name}": key for name, key in _SHAPE.items()},
    "MODEL.SWINV2.PRETRAINED_WINDOW_SIZES": _PRETRAINED_WINDOWS,
    "MODEL.SWINV2.EXTRA_NORM_PERIOD": Key(0, integer(0, 1000), "A norm on the residual stream after every so many blocks of a stage; 0: none.", FIXED),
    **{f"MODEL.SWIN_MLP.{name}": key for name, key in _SHAPE.items() if name != "QKV_BIAS"},
    **{f"MODEL.SWIN_MOE.{name}": key for name, key in _MOE.items()},

    "TRAIN.EPOCHS": Key(300, _COUNT, "Epochs to train, which is also the length of the schedule."),
    "TRAIN.IMG_SIZES": Key([], list_of(kinds.size), "Image sizes for equal shares of the updates, ending in `DATA.IMG_SIZE`: `[96, 160, 160, 224]`. Empty: that size throughout."),
    "TRAIN.MIN_STEPS": Key(0, integer(), "Add epochs until there are this many updates, unless a later source sets `TRAIN.EPOCHS`.", FREE),
    "TRAIN.EVAL_FREQ": Key(1, integer(), "Evaluate every this many epochs, and at the end. 0: chosen so that evaluation is a small part of the run.", FREE),
    "TRAIN.PROBE": Key("none", one_of("none", "first", "only"), "Fit a linear probe on frozen features: `first`, before fine-tuning, or `only`, instead of it."),
    "TRAIN.BALANCE": Key("none", one_of("none", "loss", "sampler"), "For imbalanced data: weight rare classes up in the `loss`, or draw them more often with the `sampler`."),
    "TRAIN.DISTILL.TEACHER": Key("", text, "Teacher for distillation: any weights that `--checkpoint` takes, or a timm model.", FREE),
    "TRAIN.DISTILL.WEIGHT": Key(0.5, number(0, 1, above=True), "Weight of the distillation loss. With 1, the images need no labels."),
    "TRAIN.DISTILL.TEMPERATURE": Key(1.0, number(0.01, 100), "Divides both models' logits before they are compared."),
    "TRAIN.WARMUP_EPOCHS": Key(20.0, _EPOCHS, "Epochs of linear warm-up; may be a fraction."),
    "TRAIN.BASE_LR": Key(5e-4, number(), "Peak learning rate, per `LR_REFERENCE_BATCH` images."),
    "TRAIN.WARMUP_LR": Key(5e-7, number(), "Learning rate at the start of warm-up, scaled like `BASE_LR`."),
    "TRAIN.MIN_LR": Key(5e-6, number(), "Final learning rate of the cosine, scaled like `BASE_LR`."),
    "TRAIN.LR_REFERENCE_BATCH": Key(512, integer(), "Learning rates scale by global batch / this; 0 turns that off."),
    "TRAIN.WEIGHT_DECAY": Key(0.05, number(0, 1e3), "Weight decay. It is not applied to biases, norms or position parameters."),
    "TRAIN.LAYER_DECAY": Key(1.0, number(0, 1, above=True), "Layer-wise decay: each block's learning rate is this times the next block's."),
    "TRAIN.CLIP_GRAD": Key(5.0, optional(number()), "Largest gradient norm; 0 turns clipping off."),
    "TRAIN.ACCUMULATION_STEPS": Key(1, _COUNT, "Micro-batches per update.", FREE),
    "TRAIN.CHUNK_SIZE": Key(0, integer(), "The CPU takes a micro-batch this many images at a time, to save memory. 0: chosen from the model.", FREE),
    "TRAIN.SHARD_SIZE": Key(0, kinds.shard_size, "Ranks over which weights, gradients and optimizer state are divided: a number, or `all`, as `--shard` sets. 0: none.", FREE),
    "TRAIN.USE_CHECKPOINT": Key(False, flag, "Recompute activations in backward. On the IPU: a recomputation checkpoint in the middle of each stage.", FREE),
    "TRAIN.COMPILE": Key(False, flag, "Put each block through `torch.compile` (CPU, CUDA).", FREE),
    "TRAIN.DETERMINISTIC": Key(False, flag, "Make CUDA and the NPU use deterministic kernels. The CPU always does.", FREE),
    "TRAIN.EMA_DECAY": Key(0.0, _RATE, "Decay of an EMA of the weights, which is then the model evaluated and saved. 0: none."),
    "TRAIN.BEST_METRIC": Key("", kinds.word, "The metric that selects `best.pth`; the loss breaks a tie. Empty: the task's first metric."),
    "TRAIN.PATIENCE": Key(0, integer(), "Stop after this many evaluations without a new best; 0: never.", FREE),
    "TRAIN.LOSS_SCALING": Key(None, optional(number(2**-32, 2**64)), "Loss scale: fixed on the IPU (empty: 128 for `half`); elsewhere the initial scale for `half` (empty: 65,536).", FREE),
    "TRAIN.AUTO_RESUME": Key(True, flag, "Resume from the run folder's newest checkpoint. False refuses a folder that has one.", FREE),
    "TRAIN.SAVE_STEPS": Key(0, integer(), "Also save every this many updates; 0: never.", FREE),
    "TRAIN.SAVE_MINUTES": Key(15.0, number(), "Also save when the last save is this old; 0: never.", FREE),
    "TRAIN.KEEP_CHECKPOINTS": Key(2, integer(), "Earlier checkpoints kept beside `last.pth`.", FREE),
    "TRAIN.MAX_SKIPPED_STEPS": Key(5, _COUNT, "This many non-finite updates in a row end the run.", FREE),
    "TRAIN.LR_SCHEDULER.NAME": Key("cosine", one_of("cosine", "linear", "step", "multistep"), "`cosine`, `linear` (down to a hundredth of the peak), `step` or `multistep`."),
    "TRAIN.LR_SCHEDULER.WARMUP_PREFIX": Key(True, flag, "The cosine starts when warm-up ends, rather than at step 0."),
    "TRAIN.LR_SCHEDULER.DECAY_EPOCHS": Key(30.0, number(0, 1e6, above=True), "`step`: epochs between decays."),
    "TRAIN.LR_SCHEDULER.DECAY_RATE": Key(0.1, _FRACTION, "`step`: factor of each decay."),
    "TRAIN.LR_SCHEDULER.MULTISTEPS": Key([], list_of(_EPOCHS), "`multistep`: epochs at which to decay."),
    "TRAIN.LR_SCHEDULER.GAMMA": Key(0.1, _FRACTION, "`multistep`: factor of each decay."),
    "TRAIN.OPTIMIZER.NAME": Key("adamw", one_of("adamw", "sgd", "lamb", "muon", fused_adam="adamw", fused_lamb="lamb"), "`adamw`, `sgd` (Nesterov), `lamb` or `muon`.", FIXED),
    "TRAIN.OPTIMIZER.EPS": Key(1e-8, _POSITIVE, "Epsilon of AdamW and LAMB."),
    "TRAIN.OPTIMIZER.BETAS": Key([0.9, 0.999], list_of(_RATE, 2), "Betas of AdamW, of LAMB, and of the AdamW that Muon uses outside the blocks' matrices."),
    "TRAIN.OPTIMIZER.MOMENTUM": Key(0.9, _RATE, "Momentum of SGD and Muon."),
    "TRAIN.OPTIMIZER.RTS": Key(False, flag, "IPU: shard the optimizer's state over the replicas.", FREE),

    "AUG.CROP_SCALE": Key([0.08, 1.0], interval(number(0, 1, above=True)), "Fraction of the image's area in a random crop. `[1, 1]` turns cropping off, and with it `TEST.CROP`."),
    "AUG.CROP_RATIO": Key(None, optional(interval(number(1e-3, 1e3))), "Range of a random crop's width / height. Empty: 3/4 to 4/3 of that of `IMG_SIZE`, or of the image's own with `DATA.RESIZE` `squash` or `pad`."),
    "AUG.ZOOM": Key([0.5, 2.0], interval(number(0.05, 20)), "Segmentation: range of the factor by which an image and its mask are scaled before the crop."),
    "AUG.SHIFT": Key(0, integer(0, 1024), "Move the crop by up to this many pixels, filling with black. For small images."),
    "AUG.HFLIP": Key(0.5, _FRACTION, "Probability of a horizontal flip. For regression the default is 0."),
    "AUG.VFLIP": Key(0.0, _FRACTION, "Probability of a vertical flip."),
    "AUG.ROTATE": Key(0.0, number(0, 180), "Rotate by up to this many degrees either way, filling with the mean colour."),
    "AUG.ROT90": Key(0.0, _FRACTION, "Probability of a quarter turn, to the left or the right."),
    "AUG.AUTO_AUGMENT": Key("rand-m9-mstd0.5-inc1", kinds.policy, "A timm RandAugment or AutoAugment policy, or `none`."),
    "AUG.COLOR_JITTER": Key(0.4, _FRACTION, "Brightness, contrast and saturation. As in timm, only when `AUTO_AUGMENT` is `none`."),
    "AUG.REPROB": Key(0.25, _FRACTION, "Probability of random erasing."),
    "AUG.REMODE": Key("pixel", one_of("pixel", "rand", "const"), "Erase with noise (`pixel`), one random colour (`rand`) or the mean (`const`)."),
    "AUG.RECOUNT": Key(1, integer(1, 100), "Rectangles to erase."),
    "AUG.MIXUP": Key(0.8, number(), "Mixup's alpha; 0 turns it off."),
    "AUG.CUTMIX": Key(1.0, number(), "CutMix's alpha; 0 turns it off."),
    "AUG.CUTMIX_MINMAX": Key(None, optional(interval(_FRACTION)), "Range of the CutMix box's sides, as fractions of the image. Overrides alpha."),
    "AUG.MIXUP_PROB": Key(1.0, _FRACTION, "Probability of mixing at all."),
    "AUG.MIXUP_SWITCH_PROB": Key(0.5, _FRACTION, "Probability of CutMix when both are on."),
    "AUG.MIXUP_MODE": Key("batch", one_of("batch", "pair", "elem"), "One draw per global `batch`, per `pair` or per `elem`."),

    "TEST.CALIBRATE": Key(False, flag, "Fit one temperature on the validation images, and store it. It applies to the probabilities of classes and tags."),
    "TEST.SLIDING_WINDOW": Key(False, flag, "Segmentation: predict each image in overlapping crops of `IMG_SIZE`, at `DATA.ZOOM` times its own scale."),
    "TEST.CROP": Key(True, flag, "Where `DATA.RESIZE` is empty: evaluate on a centre crop. False, or a size of 32 or less, squashes the whole image."),
    "TEST.CROP_PCT": Key(0.875, number(0.1, 1), "Fraction of the shorter side inside the centre crop."),
    "TEST.CROP_SQUASH": Key(False, flag, "Resize both sides before the centre crop, as DeiT's image processor does, so that `CROP_PCT` is the fraction of each."),
    "TEST.CROP_ROUNDING": Key("even", one_of("even", "down"), "How the centre crop's offset is rounded: to `even`, as by Microsoft, timm and torchvision, or `down`, as by transformers."),

    "IPU.LAYERS_PER_IPU": Key([], kinds.split, "Blocks per device, or `auto`. Also the split of `--pipeline`. Empty: one device.", FREE),
    "IPU.IPUS": Key(0, integer(0, 1024), "Number of devices for an `auto` split. With a list it must be 0 or the list's length.", FREE),
    "IPU.MEMORY_LIMIT_MB": Key(0.0, number(), "Estimated memory that `auto` may put on one device; 0: no limit.", FREE),
    "IPU.MAPPING_FOR_21K": Key(False, flag, "Put the head on the last device, and cut the first block of the device before it in two.", FREE),
    "IPU.NUM_LOCALREPLICA": Key(1, _COUNT, "Data-parallel replicas of the pipeline. On other devices, gradient accumulation makes up for replicas that have no ranks.", FREE),
    "IPU.GRADIENT_ACCUMULATION_STEPS": Key(1, _COUNT, "An alias of `TRAIN.ACCUMULATION_STEPS`; the later source wins.", FREE),
    "IPU.DEVICE_ITERATIONS": Key(1, _COUNT, "Updates per call to the IPU, at one learning rate.", FREE),
    "IPU.AMP": Key(0.12, number(0, 1, above=True), "Available memory proportion: each IPU's share for temporaries.", FREE),
    "IPU.STOCHASTIC_ROUNDING": Key(True, flag, "Round half-precision results stochastically in training.", FREE),
    "IPU.PARTIALS": Key("auto", one_of("auto", "float", "half"), "Type of partial sums in matmuls. `auto`: that of the weights.", FREE),
    "IPU.VERSION": Key(2, integer(1, 99), "What `--compile-only` builds for: 2 for Mk2 and Bow, 21 for the C600.", FREE),
    "IPU.EXECUTABLE_CACHE": Key("auto", text, "Folder for compiled executables. `auto`: in the user's cache folder. Empty: none.", FREE),
}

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

# Mirroring an image changes many of the numbers that describe it, such as an angle or a position.
REGRESSION_DEFAULTS = {"AUG.HFLIP": 0.0}
# `MODEL.TASK simmim` uses these defaults, which give Microsoft's input pipeline.
SIMMIM_DEFAULTS = {
    "DATA.INTERPOLATION": "bilinear",
    "AUG.CROP_SCALE": [0.67, 1.0],
    "AUG.AUTO_AUGMENT": "none",
    **dict.fromkeys(("AUG.COLOR_JITTER", "AUG.REPROB", "AUG.MIXUP", "AUG.CUTMIX"), 0.0),
}
# None of these can move a mask along with its image.
WITHOUT_MASKS = {
    "AUG.CROP_SCALE": [1.0, 1.0],
    "AUG.CROP_RATIO": None,
    "AUG.AUTO_AUGMENT": "none",
    "AUG.CUTMIX_MINMAX": None,
    "AUG.SHIFT": 0,
    **dict.fromkeys(("AUG.REPROB", "AUG.MIXUP", "AUG.CUTMIX"), 0.0),
}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "regression": REGRESSION_DEFAULTS,
    "segmentation": {**WITHOUT_MASKS, "MODEL.ALWAYS_SHIFT": True, "MODEL.LABEL_SMOOTHING": 0.0},
    "simmim": SIMMIM_DEFAULTS,
}
SIMMIM_KEYS = ("DATA.MASK_", "MODEL.SIMMIM.")
DATASET_CLASSES = {"fashion_mnist": 10, "imagenet22K": 21_841}
