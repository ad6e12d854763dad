# Fashion-MNIST, and other small images that a random crop or a change of colour would spoil.
PRECISION: [float, float]
DATA:
  DATASET: fashion_mnist
  INTERPOLATION: bilinear
  MEAN: [0.286]
  STD: [0.353]
AUG:
  CROP_SCALE: [1.0, 1.0]
  AUTO_AUGMENT: none
  COLOR_JITTER: 0
  REPROB: 0
  MIXUP: 0
  CUTMIX: 0
TEST:
  CROP: False
