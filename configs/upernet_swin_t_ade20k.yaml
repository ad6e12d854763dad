# The paper's UperNet on ADE20K, for 8 cards. Pass ADEChallengeData2016 as --data-path.
BASE: [swin_t.yaml]
MODEL:
  NAME: upernet_swin_t_ade20k
  TASK: segmentation
  PRETRAINED: microsoft/swin-tiny-patch4-window7-224
  DROP_PATH_RATE: 0.3
  SEG:
    CHANNELS: 512
DATA:
  IMG_SIZE: 512
  RESIZE: crop # the shorter side becomes 512
  INTERPOLATION: bilinear
  BATCH_SIZE: 2
  SEG:
    REDUCE_ZERO_LABEL: True
TRAIN:
  EPOCHS: 127 # 160,000 updates of 16, on 20,210 images
  WARMUP_EPOCHS: 1.19 # 1,500 updates
  EVAL_FREQ: 13
  BASE_LR: 6e-5
  WARMUP_LR: 6e-11
  LR_REFERENCE_BATCH: 0
  WEIGHT_DECAY: 0.01
  CLIP_GRAD: 0
  LR_SCHEDULER:
    NAME: linear
AUG:
  ZOOM: [0.5, 2.0]
  COLOR_JITTER: 0.5
