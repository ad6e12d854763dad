# 16 IPUs, global batch 8,192. The 21,841-way head has the last IPU to itself.
BASE: [swin_l.yaml, base/ipu.yaml, base/imagenet_22k.yaml]
PRECISION: [half, half]
MODEL:
  NAME: swin_l_21k_ipu
  DROP_PATH_RATE: 0.2
TRAIN:
  LR_REFERENCE_BATCH: 512  # the 22k recipe's rates are Microsoft's
  LOSS_SCALING: 128
IPU:
  LAYERS_PER_IPU: [3, 4, 4, 4, 4, 3, 2, 0]
  MAPPING_FOR_21K: True
  NUM_LOCALREPLICA: 2
  GRADIENT_ACCUMULATION_STEPS: 1024
