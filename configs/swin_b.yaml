BASE: [base/imagenet.yaml]
MODEL:
  TYPE: swin
  NAME: swin_b
  DROP_PATH_RATE: 0.5
  SWIN:
    EMBED_DIM: 128
    DEPTHS: [2, 2, 18, 2]
    NUM_HEADS: [4, 8, 16, 32]
    WINDOW_SIZE: 7
DATA:
  IMG_SIZE: 224
