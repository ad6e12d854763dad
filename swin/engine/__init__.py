"""A backend makes one whole optimizer update on some device, and runs inference there."""
