import pytest

from tests.support import write_classes
from tests.support.objectives import write_table


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """48 training and 23 validation images, with tags and numbers. Do not change them."""
    folder = tmp_path_factory.mktemp("tables")
    write_table(folder, "train", 48, seed=0)
    write_table(folder, "val", 23, seed=1)
    return folder


@pytest.fixture(scope="session")
def forty_classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forty")
    colours = {f"c{n:02}": (n % 4 * 70, n // 4 % 4 * 70, n // 16 * 100) for n in range(40)}
    write_classes(folder / "train", 48, colours=colours)
    write_classes(folder / "val", 41, seed=1, colours=colours)
    return folder
