# What the IPU recipes share.
PRECISION: [float, float]
MODEL:
  DEVICE: ipu
DATA:
  BATCH_SIZE: 4
TRAIN:
  BASE_LR: 1e-3
  LR_REFERENCE_BATCH: 1024
  OPTIMIZER:
    RTS: True
