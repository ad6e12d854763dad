# Fine-tunes on your own folder: swin train --cfg finetune --data-path DIR
# The architecture, image size and normalization come from the weights.
MODEL:
  NAME: finetune
  PRETRAINED: timm/swin_tiny_patch4_window7_224.ms_in22k
  DROP_PATH_RATE: 0.1
  LABEL_SMOOTHING: 0 # as in the fit of the head, which the updates would otherwise first undo
DATA:
  BATCH_SIZE: 8
TRAIN:
  PROBE: first
  EPOCHS: 1
  MIN_STEPS: 36
  EVAL_FREQ: 0
  WARMUP_EPOCHS: 0.15
  BASE_LR: 1e-4
  WARMUP_LR: 1e-6
  MIN_LR: 1e-6
  LR_REFERENCE_BATCH: 0
  LAYER_DECAY: 0.9
AUG:
  CROP_SCALE: [1.0, 1.0] # a random crop can cut out the mark that gives an image its label
  AUTO_AUGMENT: none
  COLOR_JITTER: 0
  REPROB: 0
  MIXUP: 0
  CUTMIX: 0
TEST:
  CROP: False # the whole image, whatever the weights were trained on
  CALIBRATE: True
