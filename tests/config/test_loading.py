import pytest

from swin import load_config
from swin.config import dump, flatten
from swin.config.layers import shipped_names
from swin.errors import InputError
from tests.support import cli

TEXT = (
    "# größe\nTAG: 010\nDATA:\n  IMG_SIZE: [64, 96]\nTRAIN:\n  BASE_LR: 1e-3\n  WEIGHT_DECAY: 0\n"
)


def loaded(tmp_path, content, opts=()):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path, opts)


@pytest.mark.parametrize(
    "opts, key, value",
    [
        (["TRAIN.WEIGHT_DECAY", "0"], "TRAIN.WEIGHT_DECAY", 0.0),
        (["train.base_lr=1e-3"], "TRAIN.BASE_LR", 0.001),
        (["TAG", "10"], "TAG", "10"),
        (["TAG=1.10"], "TAG", "1.10"),
        (["DATA.IMG_SIZE", "64"], "DATA.IMG_SIZE", 64),
        (["DATA.IMG_SIZE", "64x96"], "DATA.IMG_SIZE", [64, 96]),
        (["DATA.IMG_SIZE", "[64,", "96]", "SEED", "1"], "DATA.IMG_SIZE", [64, 96]),
        (["TRAIN.OPTIMIZER.NAME", "AdamW"], "TRAIN.OPTIMIZER.NAME", "adamw"),
        (["MODEL.SWIN.APE", "true"], "MODEL.SWIN.APE", True),
        (["PRECISION", "['half','float']"], "PRECISION", ["half", "float"]),
        (["MODEL.DROP.LAYERS", "::2"], "MODEL.DROP.LAYERS", "::2"),
        (["IPU.GRADIENT_ACCUMULATION_STEPS", 7], "TRAIN.ACCUMULATION_STEPS", 7),
    ],
)
def test_options_as_people_type_them(opts, key, value):
    found = flatten(load_config("swin_t", opts))[key]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.lower(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("  ", "\xa0\xa0"),
    ],
    ids=["plain", "lower case", "Windows", "UTF-16", "ANSI", "pasted from a page"],
)
def test_files_as_people_save_them(tmp_path, content):
    cfg = loaded(tmp_path, content)
    assert (cfg.TAG, cfg.DATA.IMG_SIZE, cfg.TRAIN.BASE_LR, cfg.TRAIN.WEIGHT_DECAY) == (
        "010",
        [64, 96],
        1e-3,
        0,
    )


BOMB = "A0: &a0 [1, 1, 1]\n" + "".join(f"A{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    "content, words",
    [
        ("TRAIN: {EPOCS: 3}", ["mine.yaml", "TRAIN.EPOCS", "TRAIN.EPOCHS"]),
        ("BATCH_SIZE: 3", ["DATA.BATCH_SIZE"]),
        ("SEED: 1\nseed: 2", ["line 2", "SEED is set twice"]),
        ("BASE: [mine.yaml]", ["circle"]),
        ("BASE: swin_tt", ["swin_tt", "Did you mean swin_t?"]),
        ("DATA: {BATCH_SIZE: 0}", ["DATA.BATCH_SIZE is '0'", "from 1"]),
        ("TRAIN:\n  BASE_LR: 0,001", ["point for decimals"]),
        ("TRAIN: {BASE_LR: .nan}", ["TRAIN.BASE_LR"]),
        ("MODEL: {SWIN: {NUM_HEADS: [5, 6, 12, 24]}}", ["NUM_HEADS", "96"]),
        ("MODEL: {TYPE: swin_v3}", ["swin_v3", "swinv2"]),
        ("MODEL: {SWIN_MLP: {EMBED_DIM: 3}}", ["no effect", "MODEL.SWIN.EMBED_DIM"]),
        ("MODEL: {SWINV2: {WINDOW_SIZE: 8}}", ["no effect", "MODEL.SWIN.WINDOW_SIZE"]),
        ("SEED: x\nTAG: ''\nPRINT: 1", ["3 problems", "SEED", "TAG", "PRINT_FREQ"]),
        ("DATA:\n\tIMG_SIZE: 3", ["line 2", "tabs"]),
        ('TAG: "\\UFFFFFFFF"', ["not valid YAML"]),
        ("BASE: " + "x" * 300, ["neither a file"]),
        ("#" * 300_000, ["262,144"]),
        (BOMB, ["aliases"]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_key(tmp_path, content, words):
    with pytest.raises(InputError) as refusal:
        loaded(tmp_path, content)
    for word in ["mine.yaml", *words]:
        assert word in str(refusal.value)


def test_the_later_spelling_of_accumulation_wins_and_the_config_is_frozen(tmp_path):
    cfg = loaded(tmp_path, "BASE: [swin_b_ipu]\nTRAIN: {ACCUMULATION_STEPS: 16}")
    assert cfg.IPU.GRADIENT_ACCUMULATION_STEPS == cfg.TRAIN.ACCUMULATION_STEPS == 16
    assert cfg.MODEL.SWIN.EMBED_DIM == 128
    with pytest.raises(AttributeError):
        cfg.SEED = 1


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_config_plans_and_survives_being_saved(tmp_path, name):
    cfg = load_config(name)
    assert cli("plan", "--cfg", name, "--json").json()["model"] == name
    assert loaded(tmp_path, dump(cfg)) == cfg
