"""Only holds a released name in place; the pipeline is in `swin.parallel`."""
