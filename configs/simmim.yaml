# Pre-trains Swin-T on any folder of images, with no labels: swin train --cfg simmim --data-path DIR
# The result goes into finetune as --pretrained.
MODEL:
  NAME: simmim
  TASK: simmim
  DROP_PATH_RATE: 0
  SWIN:
    WINDOW_SIZE: 6
DATA:
  IMG_SIZE: 192
  BATCH_SIZE: 16
  VAL_SHARE: 0.05
  COPIES: keep
TRAIN:
  EPOCHS: 100
  WARMUP_EPOCHS: 5
  BASE_LR: 2e-4
  MIN_LR: 2e-6
  LR_REFERENCE_BATCH: 0
  OPTIMIZER:
    BETAS: [0.9, 0.95]
AUG:
  HFLIP: 0.5
