import dataclasses

import pytest
import torch
from PIL import Image
from timm.data import ImageNetInfo

from swin.data.sources import builtin
from swin.formats import Weights
from swin.formats.fitting import head_rows, load_adapted
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from tests.support import V2, cli, randomised, relative, write_classes

ARCH = Architecture(
    1,
    (32, 32),
    num_classes=3,
    embed_dim=8,
    depths=(2, 2),
    num_heads=(1, 2),
    window_size=4,
    ape=True,
)
THOUSAND = ImageNetInfo("imagenet-1k").label_names()


def adapted(classes="abc", **changes):
    source = randomised(SwinTransformer(ARCH))
    model = SwinTransformer(dataclasses.replace(ARCH, num_classes=len(classes), **changes))
    weights = Weights("source", source.state_dict(), "swin", {}, list("abc"))
    return source, model, "; ".join(load_adapted(model, list(classes), weights, ARCH))


def test_the_21k_head_gives_microsofts_rows():
    weights = Weights("22k", {"head.weight": torch.zeros(21_841, 1)}, "official", {}, None)
    rows = list(head_rows(weights, THOUSAND).values())
    assert (rows[:3], rows[850], rows[-1], sum(rows)) == ([359, 368, 460], 5564, 21817, 6_373_512)
    assert not head_rows(weights, [str(number) for number in range(1000)])


def test_a_21k_head_is_mapped_for_eval_on_imagenets_classes(tiny, tmp_path):
    arch = dataclasses.replace(
        ARCH, depths=(2, 2, 2), num_heads=(1, 2, 2), ape=False, num_classes=21_841
    )
    state = SwinTransformer(arch).state_dict()
    state["head.bias"][[0, 5564]] = torch.tensor([20.0, 10.0])  # row 0 is none of the thousand
    torch.save({"model": state}, tmp_path / "22k.pth")
    data = write_classes(
        tmp_path / "val", 3, colours=dict.fromkeys([THOUSAND[850], THOUSAND[0]], (9, 9, 9))
    )
    result = cli(
        "eval", "--checkpoint", tmp_path / "22k.pth", "--cfg", tiny, "--data-path", data, "--json"
    )
    assert result.json()["top1"] == pytest.approx(200 / 3) and "teddy bear" in result.err


def test_head_rows_follow_their_names():
    source, model, said = adapted("cxay")
    assert torch.equal(model.head.weight[[0, 2]], source.head.weight[[2, 0]])
    assert model.head.bias[[1, 3]].tolist() == [0, 0] and "kept 2 of the head's 4 rows" in said


def test_position_tables_are_resized_bicubically():
    source, model, said = adapted(img_size=(64, 64), window_size=8)
    before, after = (
        m.layers[1].blocks[0].attn.relative_position_bias_table for m in (source, model)
    )
    expected = torch.nn.functional.interpolate(
        before.T.reshape(1, 2, 7, 7), (15, 15), mode="bicubic"
    )
    assert torch.allclose(after, expected.reshape(2, -1).T, atol=1e-6)
    assert model.absolute_pos_embed.shape == (1, 256, 8) and "resized 5 position tables" in said


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_the_adapted_stem_sees_a_grey_image_as_before(channels):
    source, model, said = adapted(in_chans=channels)
    grey = torch.randn(2, 1, 32, 32)
    assert (
        relative(model(grey.expand(-1, channels, -1, -1)), source(grey.expand(-1, 3, -1, -1)))
        < 1e-5
    )
    assert f"from 3 channels to {channels}" in said


def test_v2_remembers_the_window_that_it_was_trained_with(project, tmp_path):
    project.train("--max-steps", 1, opts=V2).ok()
    opts = ["MODEL.TYPE", "swinv2", "MODEL.SWINV2.WINDOW_SIZE", 8, "DATA.IMG_SIZE", 64]
    command = ["train", "--cfg", "finetune", "--pretrained", project.folder() / "last.pth"]
    for steps in (1, 2):
        cli(
            *command,
            "--data-path",
            project.data,
            "--output",
            tmp_path,
            "--max-steps",
            steps,
            "--opts",
            *opts,
        ).ok()
    config = torch.load(tmp_path / "finetune/default/last.pth", weights_only=True)["config"]
    assert config["MODEL"]["SWINV2"]["PRETRAINED_WINDOW_SIZES"] == [4, 4, 2]


@pytest.mark.slow
def test_the_quickstart_at_twice_the_size_beats_training_from_scratch(tmp_path):
    cli("train", "--output", tmp_path, "--max-steps", 93, "--opts", "TRAIN.EPOCHS", 1).ok()
    sample = builtin.fashion(builtin.SAMPLE, training=False)
    for index in range(300):
        folder = (
            tmp_path / "mine" / ("train" if index < 100 else "val") / f"kind {sample.labels[index]}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample.store.pixels[index]).save(folder / f"{index}.png")
    larger = [
        "DATA.IMG_SIZE",
        64,
        "MODEL.SWIN.WINDOW_SIZE",
        8,
        "TRAIN.EPOCHS",
        4,
        "TRAIN.BASE_LR",
        2e-3,
    ]
    scores = {}
    for tag, flags in {
        "scratch": [],
        "tuned": ["--pretrained", tmp_path / "quickstart/default/last.pth"],
    }.items():
        common = ["--data-path", tmp_path / "mine", "--output", tmp_path, "--batch-size", 10]
        cli("train", *common, "--tag", tag, *flags, "--opts", *larger).ok()
        scores[tag] = cli(
            "eval", "--checkpoint", tmp_path / "quickstart" / tag / "last.pth", "--json"
        ).json()["top1"]
    assert scores["tuned"] > scores["scratch"], scores
