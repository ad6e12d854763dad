"""Compare a device and precision with float32 on the CPU, for `swin check`."""
