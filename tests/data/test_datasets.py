"""A Dataset's class names, wrappers and targets are checked as a path's are."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from swin import InputError, RunError
from swin.config import load
from swin.data.sources import datasets
from swin.data.transforms.preprocess import Preprocessing
from swin.run.resolve.holdout import unseen_part
from tests.data.downloads import image, images, pets, read, refusal, targets_by_image, write

NAMES = [name for _, name in pets()]
UNCHANGED = Preprocessing((8, 8), 3, (0,) * 3, (1,) * 3, crop_pct=None)


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "pets", images("{c}/{n}.png", pets()))


def picture(number):
    return Image.open(io.BytesIO(image(number)))


class Wrapper(Dataset):
    def __init__(self, dataset, relabel=int, **attributes):
        self.dataset = dataset
        self.relabel = relabel
        vars(self).update(attributes)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        photo, label = self.dataset[index]
        return photo, self.relabel(label)


class Counted(Dataset):
    """Its `targets` are right, except at `stale`."""

    def __init__(self, count, stale=None):
        self.targets = [n % 3 for n in range(count)]
        self.stale = stale
        self.calls = 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.calls += 1
        return picture(index), (index + (index == self.stale)) % 3


def test_concatenated_folders_are_matched_by_name(tmp_path):
    rows = pets(24)
    write(tmp_path / "a", images("{c}/{n}.png", [r for r in rows[:12] if r[1] != "fox"]))
    write(
        tmp_path / "b",
        images("{c}/{n}.png", [r for r in rows if r[1] == "fox" or r in rows[13::3]]),
    )
    write(tmp_path / "c", images("{c}/{n}.png", rows[12::3]))
    a, b, c = (ImageFolder(tmp_path / name) for name in "abc")
    order = np.random.default_rng(0).permutation(24).tolist()
    for dataset in (a + b + c, Subset(c + (b + a), order)):
        assert targets_by_image(read("", data=dataset), 24) == [name for _, name in rows]
    assert "with and without `classes`" in refusal("", data=a + Counted(6))


def test_subsets_and_plain_wrappers_keep_the_names(folder):
    whole = ImageFolder(folder)
    for dataset in (Subset(whole, range(-12, 0)), Wrapper(Subset(whole, range(11, -1, -1)))):
        assert targets_by_image(read("", data=dataset), 12) == NAMES


def test_a_wrapper_may_load_the_images_of_a_dataset_of_paths(folder):
    class Loading(Wrapper):
        def __getitem__(self, index):
            path, label = self.dataset[index]
            return Image.open(path), label

    assert targets_by_image(read("", data=Loading(ImageFolder(folder, loader=str))), 12) == NAMES


class Reversed(ImageFolder):
    def __getitem__(self, index):
        photo, label = super().__getitem__(index)
        return photo, 2 - label


RELABELLED = {
    "a wrapper": lambda root: Wrapper(ImageFolder(root), lambda label: 2 - label),
    "a wrapper that copies the names": lambda root: Wrapper(
        ImageFolder(root), lambda label: 2 - label, classes=["cat", "dog", "fox"]
    ),
    "target_transform": lambda root: ImageFolder(root, target_transform=lambda label: 2 - label),
    "a subclass": Reversed,
}


@pytest.mark.parametrize("way", RELABELLED)
def test_new_numbers_under_old_names_are_refused_until_classes_is_set(folder, way):
    dataset = RELABELLED[way](folder)
    for outer in (dataset, Subset(dataset, range(12)), Wrapper(dataset)):
        assert "Set its `classes`" in refusal("", data=outer)
    dataset.classes = ["fox", "dog", "cat"]
    assert targets_by_image(read("", data=dataset), 12) == NAMES


def test_the_items_overrule_a_stale_targets_attribute():
    data = read("", data=Counted(320, stale=7))
    assert targets_by_image(data, 9) == list("012012022")


def test_a_large_datasets_targets_are_checked_as_its_items_load(monkeypatch):
    monkeypatch.setattr(datasets, "CHECKED_ITEMS", 4)
    dataset = Counted(320, stale=7)
    split = datasets.read_dataset(dataset)
    assert dataset.calls < 10
    UNCHANGED.load(split.store, 6)
    with pytest.raises(
        InputError, match=r"Counted\[7\] has the target 2, but at the start it had 1"
    ):
        UNCHANGED.load(split.store, 7)


def test_stop_iteration_in_an_item_is_an_error():
    with pytest.raises(RunError, match="StopIteration"):
        read("", data=Wrapper(Counted(6), lambda label: next(iter(()))))


def test_uint8_tensors_of_channels_first():
    items = [(pil_to_tensor(picture(n)), torch.tensor(n % 3)) for n in range(6)]
    split = datasets.read_dataset(items)
    assert split.labels.tolist() == [0, 1, 2, 0, 1, 2]
    assert all(torch.equal(UNCHANGED.load(split.store, n), items[n][0]) for n in range(6))
    assert "uint8 tensor" in refusal("", data=[(pixels / 255, label) for pixels, label in items])


def test_a_target_that_is_no_name_number_or_list_is_refused():
    assert "a flat list" in refusal("", data=[(picture(n), picture(n)) for n in range(4)])


def test_a_missing_class_is_refused_with_its_item():
    for null in (None, float("nan")):
        items = [(picture(n), label) for n, label in enumerate([0, 1, null, 1])]
        assert "list[2]" in refusal("", data=items)


FORMS = {
    "a path": lambda root: {"path": root},
    "an ImageFolder": lambda root: {"path": "", "data": ImageFolder(root)},
    "items in memory": lambda root: {"path": "", "data": list(ImageFolder(root))},
}


@pytest.mark.parametrize("scored", FORMS)
@pytest.mark.parametrize("trained", FORMS)
def test_scoring_training_images_is_refused_in_any_form(folder, tmp_path, trained, scored):
    checkpoint = {"run": read(**FORMS[trained](folder)).identity}
    other = write(tmp_path / "other", images("{c}/{n}.png", pets(12, 50)))
    unseen_part(load("swin_t"), read(**FORMS[scored](other)).train, checkpoint, "the model")
    with pytest.raises(InputError, match="trained the model"):
        unseen_part(load("swin_t"), read(**FORMS[scored](folder)).train, checkpoint, "the model")


def test_a_validation_dataset_of_training_images_is_refused(folder):
    keys = ["DATA.COPIES", "group"]
    whole = ImageFolder(folder)
    read("", *keys, data=Subset(whole, range(0, 12, 2)), val_data=Subset(whole, range(1, 12, 2)))
    with pytest.raises(InputError, match="is a training image"):
        read("", *keys, data=whole, val_data=Subset(whole, range(1, 12, 2)))
