# Segments your own images, from their masks: swin train --cfg segment --data-path DIR
# Images keep their own scale, times DATA.ZOOM: training takes crops, and prediction slides a window.
MODEL:
  NAME: segment
  TASK: segmentation
  PRETRAINED: microsoft/swin-tiny-patch4-window7-224
  DROP_PATH_RATE: 0.1
  SEG:
    LOSS: ce_dice
DATA:
  IMG_SIZE: 224
  BATCH_SIZE: 2
TRAIN:
  EPOCHS: 1
  MIN_STEPS: 1200
  EVAL_FREQ: 0
  WARMUP_EPOCHS: 0.3
  BASE_LR: 3e-3
  WARMUP_LR: 1e-5
  LR_REFERENCE_BATCH: 0
  LAYER_DECAY: 0.8
  OPTIMIZER:
    BETAS: [0.8, 0.98] # short memories, for a short run
  LR_SCHEDULER:
    NAME: linear
AUG:
  ZOOM: [0.5, 1.25]
  OBJECT_CROPS: 0.33 # with the Dice loss, this is what finds small objects
  COLOR_JITTER: 0.3
TEST:
  SLIDING_WINDOW: True
