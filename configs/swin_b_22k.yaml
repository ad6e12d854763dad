BASE: [swin_b.yaml, base/imagenet_22k.yaml]
MODEL:
  NAME: swin_b_22k
  DROP_PATH_RATE: 0.2
