# Fine-tuning on ImageNet-1k. Pass the weights with --pretrained.
TRAIN:
  EPOCHS: 30
  WARMUP_EPOCHS: 5
  BASE_LR: 2e-5
  WARMUP_LR: 2e-8
  MIN_LR: 2e-7
  WEIGHT_DECAY: 1e-8
