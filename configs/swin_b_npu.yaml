# Eight cards give the paper's global batch of 1,024. The chip decides the precision.
BASE: [swin_b.yaml]
MODEL:
  NAME: swin_b_npu
  DEVICE: npu
