"""`TRAIN.COMPILE`, with graphs captured as usual but run without generating code."""

import copy

import pytest
import torch

import swin
from swin.config import load
from swin.engine.stage import compiling
from swin.model import LayerDropout, NpuDropPath
from swin.run.build import build_model
from tests.support import SGD, randomised, relative


@pytest.fixture
def graphs():
    found = []

    def backend(graph, examples):
        found.append(" ".join(str(node.target) for node in graph.graph.nodes))
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield found
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swin_t", "swinv2_t"])
def test_a_block_is_one_graph_for_every_step_and_drop_rate(graphs, name):
    """With CUDA's kernels and drop class. The third stage's shifted blocks differ in their rate."""
    model = swin.build_model(swin.load_config(name, ["MODEL.DEVICE", "cuda"]))
    model.use_kernels("fused")
    blocks = randomised(model.layers[2].blocks[1:4:2])
    eager, shape = copy.deepcopy(blocks), model.arch.stages[2]
    assert blocks[0].drop_path.rate != blocks[1].drop_path.rate
    torch.manual_seed(0)
    with compiling(model, model.arch.unit_names):
        for mask in ([[1, 0], [0, 1]], [[1, 1], [1, 1]], [[0, 1], [0, 0]]):
            x = torch.randn(2, *shape.size, shape.dim, requires_grad=True)
            keep = torch.tensor(mask, dtype=torch.float32)
            found, expected = (b(a(x, keep=keep), keep=keep) for a, b in (blocks, eager))
            assert relative(found, expected) < 1e-5
            for out in (found, expected):
                out.square().sum().backward()
    (graph,) = graphs
    assert graph.count("layer_norm") == 2 and "scaled_dot_product" in graph and "gelu" in graph
    grads = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (blocks, eager)]
    assert relative(*grads) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_run_compiles_once_to_train_and_once_to_evaluate(graphs, project, checkpointing):
    """Its last evaluation batch is short, and its two epochs have eight updates."""
    opts = [*SGD, "MODEL.SWIN.DEPTHS", 1, "MODEL.SWIN.NUM_HEADS", 1, "MODEL.DROP.SCALE", "uniform"]
    opts += ["TRAIN.USE_CHECKPOINT", checkpointing]
    project.train(opts=opts, tag="eager").ok()
    project.train(opts=[*opts, "TRAIN.COMPILE", True]).ok()
    assert len(graphs) == 2
    project.assert_close_runs("default", "eager")


def test_layer_dropout_still_skips_and_a_cut_block_is_compiled_in_parts(graphs, tiny):
    for drop, units in [("layer_dropout", slice(None)), ("npu_drop_path", slice(4))]:
        model, seen = swin.build_model(swin.load_config(tiny, ["MODEL.DROP.TYPE", drop])), []
        block = model.layers[0].blocks[1]
        block.norm1.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(len(*given)))
        with compiling(model, model.arch.unit_names[units]):
            block.attention_half(torch.randn(3, 8, 8, 8), torch.tensor([1.0, 0, 1]))
        assert seen == [2 if drop == "layer_dropout" else 3]
    assert len(graphs) == 2 and all("softmax" in graph for graph in graphs)


@pytest.mark.parametrize("device, expected", [("cuda", NpuDropPath), ("cpu", LayerDropout)])
def test_cuda_masks_dropped_samples_and_the_cpu_skips_them(tiny, device, expected):
    assert type(build_model(load(tiny), device).layers[0].blocks[1].drop_path) is expected
