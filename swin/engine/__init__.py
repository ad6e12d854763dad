"""The backends, which run training updates and inference on each kind of device."""
