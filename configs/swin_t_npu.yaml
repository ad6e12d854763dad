# Eight cards give the paper's global batch of 1,024. The chip decides the precision.
BASE: [swin_t.yaml]
MODEL:
  NAME: swin_t_npu
  DEVICE: npu
