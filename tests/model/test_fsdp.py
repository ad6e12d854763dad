"""The model, sharded by torch's FSDP over two ranks, trains as the whole one does."""

import dataclasses

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from swin.model import SwinTransformer
from tests.support import Job, distance, randomised
from tests.support.models import ARCH


def gradients_of_a_second_update(model, images, labels):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def compare_on_this_rank():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    images = torch.randn(4, 3, *ARCH.img_size, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 1, 2, 1])
    own = slice(dist.get_rank(), None, 2)
    for version in (1, 2):
        arch = dataclasses.replace(ARCH, version=version)
        whole = randomised(SwinTransformer(arch, kernels="plain"))
        sharded = randomised(SwinTransformer(arch))
        for stage in sharded.layers:
            for module in (*stage.blocks, stage):
                fully_shard(module, mesh=mesh)
        fully_shard(sharded, mesh=mesh)

        expected = gradients_of_a_second_update(whole, images, labels)
        shards = gradients_of_a_second_update(sharded, images[own], labels[own])
        name = "layers.0.blocks.0.mlp.fc1.weight"
        assert 2 * shards[name].to_local().numel() == expected[name].numel()
        found = {name: shard.full_tensor() for name, shard in shards.items()}
        assert distance(found, expected) < 1e-4, (version, distance(found, expected))
    dist.destroy_process_group()


def test_fsdp_can_wrap_every_block_and_stage():
    Job(ranks=2, main=compare_on_this_rank).wait().ok()
