# A small Swin on the bundled Fashion-MNIST sample: about a minute on two cores.
BASE: [base/small_images.yaml]
PRINT_FREQ: 50
MODEL:
  NAME: quickstart
  DROP_PATH_RATE: 0.05
  SWIN:
    EMBED_DIM: 48
    DEPTHS: [2, 2]
    NUM_HEADS: [3, 6]
    WINDOW_SIZE: 4
DATA:
  IMG_SIZE: 32
  BATCH_SIZE: 64
TRAIN:
  EPOCHS: 10
  WARMUP_EPOCHS: 0.5
  BASE_LR: 4e-3
  LR_REFERENCE_BATCH: 0
  OPTIMIZER:
    NAME: muon
AUG:
  SHIFT: 1
  HFLIP: 0.5 # only on Fashion-MNIST: other data is not mirrored
