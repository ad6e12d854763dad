# Pre-training on ImageNet-22k.
DATA:
  DATASET: imagenet22K
  COPIES: keep
TRAIN:
  EPOCHS: 90
  WARMUP_EPOCHS: 5
  BASE_LR: 1.25e-4
  WARMUP_LR: 1.25e-7
  MIN_LR: 1.25e-6
AUG:
  HFLIP: 0.5
