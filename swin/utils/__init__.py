"""Small helpers that know nothing about Swin: files, text, seeds, logging and versions."""
