import math

import numpy as np
import pytest
import torch
import transformers
from scipy.interpolate import RectBivariateSpline
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swin
from swin.config import load
from swin.data.batch import Batch, Position
from swin.formats.fitting import geometric_offsets, resize_geometrically
from swin.objectives.simmim import local_moments
from swin.run.build import build_objective
from tests.support import V2, cli, randomised, relative, write_classes
from tests.support.objectives import MEAN, STD

SIMMIM = ["MODEL.TASK", "simmim", "DATA.MASK_PATCH_SIZE", 8]


def masked(objective, images, step=0, samples=None):
    batch = Batch.blank(len(images), ())._replace(images=images)
    return objective.prepare(batch, Position(0, step, samples or range(len(images))))


def noise(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize("family", ["Swin", "Swinv2"])
def test_loss_and_gradients_are_those_of_transformers(tiny, tmp_path, family):
    shape = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [1, 2, 2], "window_size": 4}
    config = getattr(transformers, f"{family}Config")(
        image_size=64, encoder_stride=16, drop_path_rate=0, **shape
    )
    theirs = randomised(getattr(transformers, f"{family}ForMaskedImageModeling")(config))
    theirs.save_pretrained(tmp_path / "weights")
    opts = [*SIMMIM, "DATA.IMG_SIZE", 64, "MODEL.DROP_PATH_RATE", 0]
    opts += V2 if family == "Swinv2" else []

    def as_ours(folder):
        return swin.build_model(swin.load_config(tiny, [*opts, "MODEL.PRETRAINED", folder]), True)

    ours, objective = as_ours(tmp_path / "weights"), build_objective(load(tiny, opts))
    batch = masked(objective, noise(3, 3, 64, 64))
    pixels = (batch.images / 255 - MEAN) / STD
    expected = theirs(pixels, bool_masked_pos=batch.targets["hidden"].flatten(1).bool()).loss
    found = objective(torch.nn.Identity(), ours(pixels, mask=batch.targets["hidden"]), batch).mean()
    assert relative(found, expected) < 1e-5
    (found + expected).backward()

    for parameter in theirs.parameters():  # the gradients then take the weights' way to our names
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    wanted = as_ours(tmp_path / "gradients").state_dict()
    for name, parameter in ours.named_parameters():
        assert relative(parameter.grad, wanted[name]) < 1e-4, name


def test_the_normalised_target_matches_a_direct_loop():
    images = torch.randn(2, 2, 7, 9, generator=torch.Generator().manual_seed(0))
    mean, std = local_moments(images, 5)
    for y, x in np.ndindex(7, 9):
        box = images[:, :, max(0, y - 2) : y + 3, max(0, x - 2) : x + 3].flatten(2)
        torch.testing.assert_close(mean[..., y, x], box.mean(2))
        torch.testing.assert_close(std[..., y, x], (box.var(2) + 1e-6).sqrt())


def test_a_mask_follows_from_its_step_and_place(tiny):
    objective = build_objective(load(tiny, SIMMIM))
    masks = masked(objective, noise(6, 3, 32, 32)).targets["hidden"]
    assert (masks.sum((1, 2)) == 4 * math.ceil(0.6 * 16)).all()
    assert torch.equal(masks[:, ::2, ::2], masks[:, 1::2, 1::2]) and len(masks.unique(dim=0)) == 6
    assert torch.equal(
        masked(objective, noise(2, 3, 32, 32), 0, range(3, 5)).targets["hidden"], masks[3:5]
    )
    assert not torch.equal(masked(objective, noise(6, 3, 32, 32), step=1).targets["hidden"], masks)


@pytest.mark.parametrize("side, target", [(11, 13), (7, 23), (23, 27)])
def test_tables_are_resized_by_cubic_splines(side, target):
    table = torch.randn(1, side, side, 2, generator=torch.Generator().manual_seed(0))
    known, wanted = geometric_offsets(side, target), np.arange(target) - target // 2
    assert known[side // 2 + 1] == 1
    for head, found in enumerate(resize_geometrically(table, (target, target))[0].unbind(2)):
        spline = RectBivariateSpline(known, known, table[0, :, :, head].numpy())
        np.testing.assert_allclose(found, spline(wanted, wanted), atol=1e-5)


def test_microsofts_pretraining_checkpoint_starts_a_fine_tune(project, tmp_path):
    state = randomised(swin.build_model(swin.load_config(project.cfg, SIMMIM))).state_dict()
    stored = {f"encoder.{k}": v for k, v in state.items() if not k.startswith("head.")}
    stored["decoder.0.weight"] = state["head.proj.weight"]
    stored["decoder.0.bias"] = state["head.proj.bias"]
    torch.save({"model": stored}, tmp_path / "simmim.pth")
    opts = ["MODEL.PRETRAINED", tmp_path / "simmim.pth", "MODEL.SWIN.WINDOW_SIZE", 8]
    loaded = swin.build_model(swin.load_config(project.cfg, opts), pretrained=True).state_dict()
    key = "layers.0.blocks.1.attn.relative_position_bias_table"
    expected = resize_geometrically(state[key].reshape(1, 7, 7, 1), (15, 15)).reshape(-1, 1)
    assert torch.equal(loaded[key], expected) and "mask_token" not in loaded
    assert torch.equal(loaded["norm.weight"], state["norm.weight"])


@pytest.mark.slow
def test_a_folder_without_labels_is_pretrained_on_and_then_fine_tuned(images, tmp_path):
    write_classes(tmp_path, 30, colours={"unsorted": (90, 140, 30)})
    sizes = ["EMBED_DIM", 8, "DEPTHS", "2,2", "NUM_HEADS", "1,2", "WINDOW_SIZE", 4, "IN_CHANS", 1]
    opts = {f"MODEL.SWIN.{key}": value for key, value in zip(sizes[::2], sizes[1::2])}
    opts.update({"DATA.IMG_SIZE": [24, 36], "DATA.MASK_PATCH_SIZE": 8, "DATA.BATCH_SIZE": 8})
    opts.update({"TRAIN.EPOCHS": 4, "TRAIN.WARMUP_EPOCHS": 0, "TRAIN.BASE_LR": 0.01})
    run = swin.train("simmim", opts, data=tmp_path / "unsorted", output=tmp_path / "output")
    losses = [line["loss"] for line in run.metrics if line["split"] == "val"]
    assert losses[-1] < losses[0]
    scores = swin.evaluate(run.best, report=tmp_path / "report")
    assert scores["loss"] == pytest.approx(min(losses))
    page = (tmp_path / "report" / "report.html").read_text()
    assert page.count("<img") == 3 * scores["images"]
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert "val/reconstructed" in events.Tags()["images"]

    cli("predict", images / "val", "--checkpoint", run.best).refused("--pretrained")
    tuned = swin.train(
        "finetune", ["TRAIN.EPOCHS", 1], data=images, pretrained=run.best, output=tmp_path
    )
    assert swin.evaluate(tuned.best)["top1"] > 60
