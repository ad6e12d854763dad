"""The backend for the Graphcore IPU."""
