BASE: [base/imagenet.yaml]
MODEL:
  TYPE: swinv2
  NAME: swinv2_b
  DROP_PATH_RATE: 0.5
  SWINV2:
    EMBED_DIM: 128
    DEPTHS: [2, 2, 18, 2]
    NUM_HEADS: [4, 8, 16, 32]
    WINDOW_SIZE: 8
DATA:
  IMG_SIZE: 256
