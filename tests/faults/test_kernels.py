"""The compiled kernels' cache and workspace."""

import ctypes
import threading

import psutil
import pytest
import torch

from swin.kernels.cpu import library, operations
from swin.utils import host
from tests.support.models import needs_kernels

pytestmark = needs_kernels


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty cache. The compiler's answer is the library that is in use, as it is slow."""
    with open(library._library()._name, "rb") as file:
        built, calls = file.read(), []
    monkeypatch.setattr(library, "_compile", lambda command: calls.append(command) or built)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return calls


def load():
    found = library._library.__wrapped__()
    assert isinstance(found, ctypes.CDLL) and found.lanes() == library.lanes(), found
    return found._name


@pytest.mark.parametrize("length", [0, 100, 20_000])
def test_a_library_that_is_cut_short_is_built_again(compilations, tmp_path, length):
    load()
    (path,) = (tmp_path / "cache/swin").iterdir()
    whole = path.read_bytes()
    load()
    assert len(compilations) == 1
    path.unlink()  # this process has that file mapped
    path.write_bytes(whole[:length])
    load()
    assert len(compilations) == 2 and path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_does_not_lose_the_kernels(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert load().startswith(str(host.scratch_folder()))


def test_a_threads_workspace_ends_with_it():
    a, b, out = torch.randn(48, 256), torch.randn(256, 384), torch.empty(48, 384)

    def in_threads(count):
        for _ in range(count):
            thread = threading.Thread(
                target=operations.matmul, args=(a, b, out, False, None, False)
            )
            thread.start()
            thread.join()
        return psutil.Process().memory_info().rss

    before = in_threads(10)
    assert in_threads(300) - before < 20e6
    torch.testing.assert_close(out, a @ b, atol=1e-3, rtol=0)
