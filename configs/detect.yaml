# Finds objects in your own images, from their boxes: swin train --cfg detect --data-path DIR
# It suits a laptop and a few hundred images. For small objects, raise DATA.IMG_SIZE.
MODEL:
  NAME: detect
  TASK: detection
  PRETRAINED: microsoft/swin-tiny-patch4-window7-224
  DROP_PATH_RATE: 0.2
DATA:
  IMG_SIZE: 336 # the first three stages are then whole windows, which the fused kernels need
  RESIZE: squash
  BATCH_SIZE: 2
TRAIN:
  EPOCHS: 1
  MIN_STEPS: 1000
  EVAL_FREQ: 0
  WARMUP_EPOCHS: 0.5
  BASE_LR: 7e-4
  WARMUP_LR: 1e-5
  LR_REFERENCE_BATCH: 0
  LAYER_DECAY: 0.8
  OPTIMIZER:
    BETAS: [0.8, 0.98] # short memories, for a short run
  LR_SCHEDULER:
    NAME: linear
AUG:
  ZOOM: [0.8, 1.4]
  COLOR_JITTER: 0.2
