# The paper's ImageNet-1k recipe. Every key that is not named here has the paper's value by default.
DATA:
  EXIF_ROTATE: False
  COPIES: keep
TRAIN:
  EPOCHS: 300
  WARMUP_EPOCHS: 20
  BASE_LR: 5e-4  # per 512 images, so 1e-3 at the paper's global batch of 1,024
  WEIGHT_DECAY: 0.05
  CLIP_GRAD: 5.0
AUG:
  HFLIP: 0.5
