# SwinV2-H, with the recipe of ImageNet-22k. The paper gives no heads; these have 32 channels each.
BASE: [base/imagenet_22k.yaml]
MODEL:
  TYPE: swinv2
  NAME: swinv2_h
  DROP_PATH_RATE: 0.3
  SWINV2:
    EMBED_DIM: 352
    DEPTHS: [2, 2, 18, 2]
    NUM_HEADS: [11, 22, 44, 88]
    WINDOW_SIZE: 12
    EXTRA_NORM_PERIOD: 6
DATA:
  IMG_SIZE: 192
  BATCH_SIZE: 32
TRAIN:
  WEIGHT_DECAY: 0.1
  USE_CHECKPOINT: True
