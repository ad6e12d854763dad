BASE: [base/imagenet.yaml]
MODEL:
  TYPE: swinv2
  NAME: swinv2_s
  DROP_PATH_RATE: 0.3
  SWINV2:
    EMBED_DIM: 96
    DEPTHS: [2, 2, 18, 2]
    NUM_HEADS: [3, 6, 12, 24]
    WINDOW_SIZE: 8
DATA:
  IMG_SIZE: 256
