"""Ways for ranks to share the tiny config's global batch of 12."""

from tests.support.jobs import Job

TWO = ["IPU.LAYERS_PER_IPU", "3,3"]
FOUR_21K = ["IPU.LAYERS_PER_IPU", "1,3,2,0", "IPU.MAPPING_FOR_21K", True]
# ranks, batch size, accumulation, split
LAYOUTS = {
    "accumulation": (1, 3, 4, []),
    "2 ranks": (2, 3, 2, []),
    "3 ranks": (3, 2, 2, []),
    "2 stages": (2, 3, 4, TWO),
    "4 stages with the 21k mapping": (4, 2, 6, FOUR_21K),
    "2 stages x 2 replicas": (4, 3, 2, TWO),
}
SHARDED = {
    "2 shards": (2, 3, 2, ["TRAIN.SHARD_SIZE", "all"]),
    "3 shards": (3, 4, 1, ["TRAIN.SHARD_SIZE", "all"]),
    "4 shards": (4, 3, 1, ["TRAIN.SHARD_SIZE", "all"]),
    "2 shards x 2 replicas": (4, 3, 1, ["TRAIN.SHARD_SIZE", 2]),
}


def start(project, layout, *flags, opts=(), tag="default", prepare=None):
    """Start training in the layout of that name, and return the running Job."""
    ranks, size, accumulation, split = {**LAYOUTS, **SHARDED}[layout]
    flags = [*flags, "--batch-size", size, "--accumulation-steps", accumulation]
    opts = [*opts, *split, "TRAIN.CHUNK_SIZE", size - 1]  # as large models have
    command = project.command(*flags, *["--pipeline"] * ("stages" in layout), opts=opts, tag=tag)
    return Job(*command, ranks=ranks, prepare=prepare)
