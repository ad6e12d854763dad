# A linear probe on your own images: swin train --cfg probe --data-path DIR
# One pass gives the features, and the head is fitted to them. Nothing else changes.
MODEL:
  NAME: probe
  PRETRAINED: timm/swin_tiny_patch4_window7_224.ms_in22k
DATA:
  BATCH_SIZE: 16
TRAIN:
  PROBE: only
  EPOCHS: 1
TEST:
  CROP: False # the whole image, whatever the weights were trained on
  CALIBRATE: True
