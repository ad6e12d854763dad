"""Completes a config from the weights, the stored run, the data and the device, and checks it."""
