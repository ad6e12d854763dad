# SwinV2-G, whose 48 GB of weights, gradients and optimizer state are sharded over all ranks.
# The paper gives no heads; these have 32 channels each.
BASE: [swinv2_h.yaml]
MODEL:
  NAME: swinv2_g
  SWINV2:
    EMBED_DIM: 512
    DEPTHS: [2, 2, 42, 4]
    NUM_HEADS: [16, 32, 64, 128]
TRAIN:
  SHARD_SIZE: all
