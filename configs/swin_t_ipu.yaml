# 16 IPUs, global batch 1,024.
BASE: [swin_t.yaml, base/ipu.yaml]
MODEL:
  NAME: swin_t_ipu
IPU:
  LAYERS_PER_IPU: [2, 3, 5, 2]
  NUM_LOCALREPLICA: 4
  GRADIENT_ACCUMULATION_STEPS: 64
