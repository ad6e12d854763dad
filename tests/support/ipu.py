"""Options that train the tiny config on the IPU stand-in, beside the `poptorch` fixture."""

# Two stages, two replicas and three micro-batches of two: the tiny config's global batch of 12.
PIPELINE = ["IPU.LAYERS_PER_IPU", "3,3", "IPU.NUM_LOCALREPLICA", 2, "DATA.BATCH_SIZE", 2]
IPU = ["MODEL.DEVICE", "ipu", *PIPELINE, "IPU.GRADIENT_ACCUMULATION_STEPS", 3]
