# swin_t_fast with Muon in place of AdamW. Its accuracy and its best rate have not been measured.
BASE: [swin_t_fast.yaml]
MODEL:
  NAME: swin_t_fast_muon
TRAIN:
  OPTIMIZER:
    NAME: muon
