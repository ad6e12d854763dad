"""Builds CANN libraries that do nothing, so that the released torch-npu imports without an NPU."""

import importlib.util
import re
import subprocess
from pathlib import Path

LIBRARIES = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
_OF_CANN = re.compile(r"(acl|rt[A-Z]|Hccl|Msprof|_ZNK?(2ge|4gert))\w*")

# The few calls whose answers matter.
_ANSWERS = r"""
#include <stdlib.h>
#include <string.h>
int aclrtGetDeviceCount(unsigned *count) { *count = 1; return 0; }
int aclrtGetDevice(int *index) { *index = 0; return 0; }
const char *aclrtGetSocName(void) { return getenv("EMPTY_CANN_CHIP"); }
const char *aclGetRecentErrMsg(void) { return ""; }
int aclrtCreateStream(void **stream) { *stream = malloc(8); return 0; }
int aclrtCreateStreamWithConfig(void **stream) { *stream = malloc(8); return 0; }
size_t aclGetCompileoptSize(void) { return 8; }
int aclGetCompileopt(int option, char *value) { strcpy(value, "disable"); return 0; }
"""


def build(folder):
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    binaries = [*package.glob("_C.*.so"), *package.glob("lib/*.so")]
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)
    names = {word for word in undefined.split() if _OF_CANN.fullmatch(word)}
    for header in package.glob("include/third_party/acl/inc/acl/*.h"):  # it looks these up by name
        names.update(re.findall(r"\b(acl[A-Za-z]\w+)\s*\([^*]", header.read_text(errors="replace")))
    names -= set(re.findall(r"acl\w+", _ANSWERS))
    source = folder / "empty.c"
    source.write_text(
        _ANSWERS + "".join(f"long {name}(void) {{ return 0; }}\n" for name in sorted(names))
    )
    subprocess.run(["gcc", "-c", "-fPIC", source, "-o", folder / "empty.o"], check=True)
    for name in LIBRARIES:
        subprocess.run(
            ["gcc", "-shared", folder / "empty.o", "-o", folder / f"lib{name}.so"], check=True
        )
