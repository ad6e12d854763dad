# Swin-MLP-T with 24 channels for each head.
BASE: [base/imagenet.yaml]
MODEL:
  TYPE: swin_mlp
  NAME: swin_mlp_t
  DROP_PATH_RATE: 0.2
  SWIN_MLP:
    EMBED_DIM: 96
    DEPTHS: [2, 2, 6, 2]
    NUM_HEADS: [4, 8, 16, 32]
    WINDOW_SIZE: 8
DATA:
  IMG_SIZE: 256
