BASE: [base/imagenet.yaml]
MODEL:
  TYPE: swin
  NAME: swin_t
  DROP_PATH_RATE: 0.2
  SWIN:
    EMBED_DIM: 96
    DEPTHS: [2, 2, 6, 2]
    NUM_HEADS: [3, 6, 12, 24]
    WINDOW_SIZE: 7
DATA:
  IMG_SIZE: 224
