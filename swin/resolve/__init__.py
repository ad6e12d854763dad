"""Turns a config, weights, data, a device and a stored run into one frozen plan."""
