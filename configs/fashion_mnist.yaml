# All of Fashion-MNIST, from scratch: swin train --cfg fashion_mnist --data-path DIR_OF_IDX_FILES
BASE: [base/small_images.yaml]
PRECISION: [] # what suits the device
PRINT_FREQ: 100
MODEL:
  NAME: fashion_mnist
  STEM: conv
  DROP_PATH_RATE: 0
  LABEL_SMOOTHING: 0.2
  SWIN:
    IN_CHANS: 1
    EMBED_DIM: 64
    DEPTHS: [1, 1]
    NUM_HEADS: [4, 8]
    WINDOW_SIZE: 7
    MLP_RATIO: 2
    APE: True
DATA:
  IMG_SIZE: 28
  BATCH_SIZE: 256
  COPIES: keep
TRAIN:
  EPOCHS: 13
  EVAL_FREQ: 5
  WARMUP_EPOCHS: 0.3
  BASE_LR: 1e-2
  LR_REFERENCE_BATCH: 0
  WEIGHT_DECAY: 0.3
  LR_SCHEDULER:
    NAME: linear
  OPTIMIZER:
    NAME: muon
    MUON_PARTS: [blocks, stem]
AUG:
  SHIFT: 1
