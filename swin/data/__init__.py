"""From files on disk to uint8 batches: sources, decoding, augmentation and sampling."""
