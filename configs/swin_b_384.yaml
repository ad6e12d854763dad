# Pass 224 px weights, 1k or 22k, with --pretrained. Their position tables are resized.
BASE: [swin_b_22k_to_1k.yaml]
MODEL:
  NAME: swin_b_384
  SWIN:
    WINDOW_SIZE: 12
DATA:
  IMG_SIZE: 384
TEST:
  CROP: False
