# Swin-MoE-S with 32 experts, on ImageNet-22k. Microsoft routes 128 images together, which is
# MODEL.SWIN_MOE.GROUP_SIZE 128 with a batch size of 128.
BASE: [base/imagenet_22k.yaml]
MODEL:
  TYPE: swin_moe
  NAME: swin_moe_s
  DROP_PATH_RATE: 0.2
  SWIN_MOE:
    EMBED_DIM: 96
    DEPTHS: [2, 2, 18, 2]
    NUM_HEADS: [3, 6, 12, 24]
    WINDOW_SIZE: 12
    MLP_FC2_BIAS: False
    INIT_STD: 0.005
    MOE_BLOCKS: [[-1], [-1], [1, 3, 5, 7, 9, 11, 13, 15, 17], [1]]
    NUM_EXPERTS: 32
    MOE_DROP: 0.1
DATA:
  IMG_SIZE: 192
TRAIN:
  WARMUP_EPOCHS: 10
  WEIGHT_DECAY: 0.1
  CLIP_GRAD: 3.0
