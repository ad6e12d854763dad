# The paper's ImageNet-1k recipe is the default of every key; these are the ones that define it.
DATA:
  EXIF_ROTATE: False
  COPIES: keep
TRAIN:
  EPOCHS: 300
  WARMUP_EPOCHS: 20
  BASE_LR: 5e-4  # per 512 images, so 1e-3 at the paper's global batch of 1,024
  WEIGHT_DECAY: 0.05
  CLIP_GRAD: 5.0
