"""From `IPU.LAYERS_PER_IPU` to the units on each device, and what each device has to carry."""
