# Pass the 22k weights with --pretrained. Their head is mapped to ImageNet's 1,000 classes.
BASE: [swin_b.yaml, base/imagenet_finetune.yaml]
MODEL:
  NAME: swin_b_22k_to_1k
  DROP_PATH_RATE: 0.2
