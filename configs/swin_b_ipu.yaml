# 16 IPUs, global batch 1,024.
BASE: [swin_b.yaml, base/ipu.yaml]
MODEL:
  NAME: swin_b_ipu
IPU:
  LAYERS_PER_IPU: [2, 2, 3, 3, 5, 5, 2, 2]
  NUM_LOCALREPLICA: 2
  GRADIENT_ACCUMULATION_STEPS: 128
