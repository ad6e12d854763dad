import itertools
import json
import random
import re
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from swin.errors import InputError
from swin.model import SwinTransformer
from swin.model.architecture import Architecture, describe_units, unit_of
from swin.model.partition import MemoryModel, Splitter
from tests.support import ROOT, cli
from tests.support.models import random_architecture

# The first unit on each IPU in Graphcore's Swin example.
PLACEMENTS = {
    "swin_t_ipu": ["1.0.attn", "2.1.attn", "3.0.attn"],
    "swin_b_ipu": [
        "1.0.attn",
        "2.0.attn",
        "2.3.attn",
        "2.6.attn",
        "2.11.attn",
        "2.16.attn",
        "3.0.attn",
    ],
    "swin_l_21k_ipu": [
        "1.1.attn",
        "2.3.attn",
        "2.7.attn",
        "2.11.attn",
        "2.15.attn",
        "3.0.mlp",
        "head",
    ],
}


@pytest.mark.parametrize("name", PLACEMENTS)
def test_graphcores_placements(name):
    plan = cli("plan", "--cfg", name, "--json").json()
    firsts = [re.sub(r"layers\.|blocks\.", "", stage["units"][0]) for stage in plan["stages"]]
    assert firsts == ["patch_embed", *PLACEMENTS[name]]
    assert plan["stages"][-1]["units"][-1] == "head"
    assert plan["global_batch"] == (8192 if "21k" in name else 1024)
    assert plan["learning_rate"] == pytest.approx(2e-3 if "21k" in name else 1e-3)


def test_the_21k_mapping_on_another_number_of_devices():
    arch = Architecture()
    stages = Splitter(arch, 4, True).stages([4, 6, 2, 0])
    firsts = [arch.unit_names[stage.start] for stage in stages]
    assert firsts == ["patch_embed", "layers.2.blocks.0.attn", "layers.3.blocks.0.mlp", "head"]


@pytest.mark.parametrize("layers", [[2, 3, 7, 2], [2, 2], [14, -2], [6, 0, 6], [6, 6, 0], [1] * 13])
def test_a_bad_split_is_refused_with_one_that_works(layers):
    with pytest.raises(InputError, match="LAYERS_PER_IPU") as refusal:
        Splitter(Architecture(), len(layers), False).stages(layers)
    offered = json.loads(re.search(r"would work: (\[.*\])", str(refusal.value))[1])
    assert Splitter(Architecture(), len(offered), False).problem_with(offered) is None


@pytest.mark.parametrize("seed", range(25))
def test_auto_is_as_good_as_brute_force(seed):
    rng = random.Random(seed)
    depths = tuple(rng.randint(1, 3) for _ in range(3))
    arch = Architecture(depths=depths, num_heads=(3, 6, 12), num_classes=rng.choice([10, 200_000]))
    splitter = Splitter(arch, rng.randint(2, 4), rng.random() < 0.5)
    costs, memory = describe_units(arch), MemoryModel(4, 8, recomputes=rng.random() < 0.5)

    def measures(layers):
        stages = [costs[stage.start : stage.stop] for stage in splitter.stages(layers)]
        sizes = [memory.total(units, n, len(stages)) for n, units in enumerate(stages)]
        return max(sum(unit.flops for unit in units) for units in stages), max(sizes)

    every = itertools.product(range(arch.depth + 1), repeat=splitter.devices)
    options = [measures(layers) for layers in every if not splitter.problem_with(layers)]
    for limit in [
        size - less for _, size in rng.sample(options, min(3, len(options))) for less in (0, 1)
    ]:
        expected = min((flops for flops, size in options if size <= limit), default=None)
        best = splitter.best(memory, limit)
        assert (best and measures(best)[0]) == expected


@pytest.mark.parametrize("seed", range(10))
def test_costs_and_shapes_match_the_real_model(seed):
    arch = random_architecture(seed)
    model, x = SwinTransformer(arch, kernels="plain"), torch.zeros(1, *arch.boundary_shapes[0])
    for unit, cost, shape in zip(model.units(), describe_units(arch), arch.boundary_shapes[1:]):
        own = [p.numel() for name, p in model.named_parameters() if unit_of(name) == unit.name]
        with FlopCounterMode(display=False) as counter:
            x = unit.run(x, None)
        assert (sum(own), x.shape[1:]) == (cost.parameters, shape), unit.name
        if not (arch.version == 2 and unit.name.endswith("attn")):  # its bias is not per image
            assert counter.get_total_flops() == cost.flops, unit.name


@pytest.mark.parametrize(
    "opts, words",
    [
        (["IPU.GRADIENT_ACCUMULATION_STEPS", 14], ["is 14", "at least 15"]),
        (["PRECISION", "bfloat16"], ["PRECISION", "[half, half]"]),
        (["PRECISION", "half,float"], ["PRECISION", "[float, float]"]),
        (["IPU.NUM_LOCALREPLICA", 9], ["72 IPUs", "64"]),
        (["TRAIN.OPTIMIZER.NAME", "muon"], ["muon", "adamw"]),
        (["TRAIN.OPTIMIZER.NAME", "lamb"], ["CLIP_GRAD"]),
        (["MODEL.DROP.TYPE", "layer_dropout"], ["npu_drop_path"]),
        (
            ["IPU.LAYERS_PER_IPU", "auto", "IPU.IPUS", 4, "IPU.MEMORY_LIMIT_MB", 5],
            ["MEMORY_LIMIT_MB"],
        ),
        (["IPU.LAYERS_PER_IPU", "2,2", "PRECISION", "bf16"], ["2 problems"]),
    ],
)
def test_plan_makes_the_ipus_checks(opts, words):
    cli("plan", "--cfg", "swin_b_ipu", "--opts", *opts).refused(*words)


@pytest.mark.parametrize("name", ["swin_t_ipu", "swin_b_ipu"])
def test_the_global_batch_is_the_same_on_a_cpu(name):
    plan = cli("plan", "--cfg", name, "--device", "cpu", "--json").json()
    assert (plan["global_batch"], plan["learning_rate"]) == (1024, pytest.approx(1e-3))
    own = cli("plan", "--cfg", name, "--device", "cpu", "--accumulation-steps", 2, "--json").json()
    assert own["global_batch"] == 8


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_does_not_import_torch(arguments):
    program = f"import sys, swin.cli; swin.cli.main({arguments}); print('torch' in sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert out.endswith("False\n") and "usage" in out
