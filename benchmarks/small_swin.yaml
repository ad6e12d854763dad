# A small Swin with the patch stem, for the benchmarks on images of 32 px.
BASE: [../configs/base/small_images.yaml]
PRECISION: [] # what suits the device
PRINT_FREQ: 200
MODEL:
  NAME: small_swin
  DROP_PATH_RATE: 0.05
  SWIN:
    IN_CHANS: 1
    EMBED_DIM: 64
    DEPTHS: [2, 2]
    NUM_HEADS: [4, 8]
    WINDOW_SIZE: 4
    APE: True
DATA:
  IMG_SIZE: 32
  BATCH_SIZE: 128
  COPIES: keep
TRAIN:
  EPOCHS: 12
  WARMUP_EPOCHS: 0.5
  BASE_LR: 4e-3
  LR_REFERENCE_BATCH: 0
  OPTIMIZER:
    NAME: muon
AUG:
  HFLIP: 0.5
  SHIFT: 1
  REPROB: 0.25
