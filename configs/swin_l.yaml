# The paper trains Swin-L from ImageNet-22k only. This gives it the 1k recipe of Swin-B.
BASE: [base/imagenet.yaml]
MODEL:
  TYPE: swin
  NAME: swin_l
  DROP_PATH_RATE: 0.5
  SWIN:
    EMBED_DIM: 192
    DEPTHS: [2, 2, 18, 2]
    NUM_HEADS: [6, 12, 24, 48]
    WINDOW_SIZE: 7
DATA:
  IMG_SIZE: 224
