# Swin-T on ImageNet-1k with half the arithmetic of swin_t, by EfficientTrain++ (Wang et al., 2024).
BASE: [swin_t.yaml]
MODEL:
  NAME: swin_t_fast
  DROP_PATH_RATE: 0.15
TRAIN:
  EPOCHS: 348 # the arithmetic of 150 epochs at 224 px
  IMG_SIZES: [96, 96, 96, 160, 160, 224] # which get about 20%, 40% and 40% of it
  ACCUMULATION_STEPS: 4 # a global batch of 4,096 on 8 cards, and so a peak rate of 4e-3
