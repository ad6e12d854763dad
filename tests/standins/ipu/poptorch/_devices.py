"""Which device PopTorch asks for, as in CompilerImpl::createDevice."""

import os

HARDWARE_VERSION = 2


def emulated(options):
    names = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")
    return options.get("use_model", any(int(os.environ.get(name, 0)) for name in names))


def target(options, used):
    """The version and the count. Only hardware is rounded up."""
    if emulated(options):
        return "model", used
    if "offline" in options:
        return options["offline"], used
    return HARDWARE_VERSION, 2 ** (used - 1).bit_length()
