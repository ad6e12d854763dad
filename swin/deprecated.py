"""Released names that have moved or been renamed. Each works, with a DeprecationWarning.

The package itself uses none of them. They are put in place as their modules are imported.
"""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# All names are below `swin`. A package takes its modules along, and a new name may be old in turn.
MODULES = {
    "backends.devices": "devices.base",
    "backends.npu": "devices.npu",
    "backends.objective": "data.transforms.normalize",
    "backends.parcels": "parallel.serialization",
    "backends.pipeline": "backends.eager",
    "backends.ranks": "parallel.ranks",
    "build": "builders",
    "builders.data": "resolve.data",
    "builders.layout": "resolve.layout",
    "builders.resolve": "resolve.setup",
    "checking": "commands.checking",
    "data.augment": "data.transforms.augment",
    "data.bands": "data.images.floats",
    "data.builtin": "data.sources.builtin",
    "data.datasets": "data.sources.datasets",
    "data.decode": "data.images.decode",
    "data.discover": "data.sources.discover",
    "data.folders": "data.sources.folders",
    "data.mixing": "data.transforms.mixing",
    "data.normalize": "data.transforms.normalize",
    "data.overlap": "data.audit.overlap",
    "data.parquet": "data.tables.parquet",
    "data.preprocess": "data.transforms.preprocess",
    "data.recolour": "data.transforms.recolour",
    "data.stores": "data.io.stores",
    "inference.analysis": "objectives.outcomes",
    "inference.heatmaps": "reports.heatmaps",
    "model.native": "model.kernels.cpu",
    "runs": "commands",
    "spec": "architecture",
    "spec.architecture": "architecture.shape",
    "spec.devices": "devices.capabilities",
    "stages": "architecture",
    "stages.costs": "architecture.units",
    "stages.split": "architecture.partition",
    "training.groups": "optim.groups",
    "training.schedule": "optim.schedule",
    **{name: f"utils.{name}" for name in ("compat", "host", "outputs", "seeding")},
}
# Today's module, or module:Class -> old member -> new member, or module:member
MEMBERS = {
    "architecture.drop:DropSchedule": {"draw": "draw_mask"},
    "architecture.shape:Architecture": {"levels": "stages"},
    "architecture.units": {
        "unit_costs": "architecture.shape:describe_units",
        "describe_units": "architecture.shape:describe_units",
        "MemoryModel": "architecture.memory:MemoryModel",
    },
    "backends.base:Backend": {
        "evaluation_rows": "eval_batch_size",
        "copy": "dp_rank",
        "copies": "dp_size",
    },
    "backends.eager": {"PipelineBackend": "EagerBackend"},
    "builders.backends": {
        "open_device": "devices.opening:open_device",
        "choose_precision": "resolve.setup:choose_precision",
    },
    "builders.models": {"with_drop_type": "resolve.migrations.config:with_drop_type"},
    "builders.pixels": {"check_channels": "resolve.pixels:check_channels"},
    "commands.checking.compare:Target": {"place": "device"},
    "config": {"amended": "with_overrides"},
    "data.batch:Batch": {"labels": "targets", "share": "lam"},
    "data.images.decode": {"Photo": "LazyImage"},
    "data.images.floats": {"Bands": "FloatImage"},
    "data.loader": {"Share": "Shard"},
    "data.loader:Shard": {"copy": "dp_rank", "copies": "dp_size"},
    "data.loader:TrainingLoader": {"share": "shard"},
    "data.transforms.normalize": {"Normalise": "Normalize"},
    "devices.base:Device": {"place": "torch_device"},
    "model.attention": {"CosineAttention": "model.blocks.v2:CosineAttention"},
    "model.kernels.cpu": {
        "handles": "model.kernels:is_native",
        "handles_products": "model.kernels:is_native_matmul",
    },
    "model.kernels.cpu.library": {"has_brief_products": "has_bf16_matmul"},
    "model.kernels.cpu.operations": {
        "product": "matmul",
        "has_own_products": "model.kernels.cpu.library:is_available",
        "mlp": "model.kernels.cpu:mlp",
    },
    "model.transformer": {"PATHS": "model.kernels:KERNELS"},
    "model.transformer:SwinTransformer": {"path": "kernels"},
    "objectives.many_classes": {"Sampled": "SampledSoftmax"},
    "parallel.ranks:Ranks": {
        "count": "world_size",
        "local_count": "local_world_size",
        "leads": "is_main",
        "exchange": "all_gather",
        "collect": "gather",
        "from_leader": "broadcast",
    },
    "reports.heatmaps": {"evidence": "class_activation_map"},
    "resolve.data": {"training_loader": "builders.loaders:training_loader"},
}
# module:function or module:Class.method -> old keyword -> new
KEYWORDS = {
    "builders.loaders:training_loader": {"share": "shard"},
    "commands.checking.compare:Target.__new__": {"place": "device"},
    "data.transforms.augment:Augmenter.one": {"row": "sample"},
    "data.transforms.augment:Draws.__init__": {"rows": "samples"},
    "data.batch:Batch.__new__": {"labels": "targets", "share": "lam"},
    "data.batch:Batch.blank": {"rows": "samples"},
    "data.loader:Shard.__new__": {"copy": "dp_rank", "copies": "dp_size"},
    "data.loader:TrainingLoader.__init__": {"share": "shard"},
    "data.transforms.mixing:Mixing.apply": {"rows": "samples"},
    "data.split:Split.hold_out": {"share": "fraction"},
    "model.transformer:SwinTransformer.__init__": {"path": "kernels"},
    "parallel.ranks:Ranks.__init__": {"count": "world_size", "local_count": "local_world_size"},
}
# An objective's old method -> new. A subclass may call or override either.
_METHODS = {"study": "fit_targets", "interpret": "postprocess"}
# An old member -> its old keywords. Only the old name is wrapped, so no forward pass pays for it.
_KEYWORDS_OF_OLD_NAMES = {
    "draw": {"rows": "samples"},
    "handles": {"path": "setting"},
    "handles_products": {"path": "setting"},
    "product": {"brief": "rounding"},
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in sys.modules if name.startswith("swin.")]:
        _add_old_names(sys.modules[name])


def link_methods(cls: type) -> None:
    """Give a class each renamed method that it defines under the other name too."""
    for old, new in _METHODS.items():
        if old in vars(cls):
            _warn(f"{cls.__name__}.{old}", new)
            setattr(cls, new, vars(cls)[old])
        elif new in vars(cls):
            setattr(cls, old, vars(cls)[new])


def _warn(old: str, new: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__name__, "importlib")):
        level += "importlib._bootstrap" not in frame.f_code.co_filename  # warnings skips these
        frame = frame.f_back
    warnings.warn(f"{old} is now {new}.", DeprecationWarning, level)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("swin."):
            return None
        for old in sorted(MODULES, key=len, reverse=True):
            if f"{name}.".startswith(f"swin.{old}."):
                new = name.replace(old, MODULES[old], 1)
                return ModuleSpec(name, self, origin=new)  # type: ignore[arg-type]
        spec: Any = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(_execute, spec.loader.exec_module)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.origin)
        _warn(module.__name__, module.__spec__.origin)


def _execute(execute: Any, module: ModuleType) -> None:
    execute(module)
    _add_old_names(module)


def _add_old_names(module: ModuleType) -> None:
    for where, renames in {**MEMBERS, **KEYWORDS}.items():
        holder, _, inside = where.partition(":")
        if module.__name__ != f"swin.{holder}":
            continue
        if not inside:
            module.__getattr__ = functools.partial(_member, module, renames)  # type: ignore
        elif where in MEMBERS:
            for old, new in renames.items():
                setattr(getattr(module, inside), old, _attribute(inside, old, new))
        else:
            owner, _, name = inside.rpartition(".")
            _accept_keywords(getattr(module, owner) if owner else module, name, renames)


def _member(module: ModuleType, renames: dict[str, str], name: str) -> Any:
    if name not in renames:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    holder, _, new = renames[name].rpartition(":")
    source = importlib.import_module(f"swin.{holder}") if holder else module
    _warn(f"{module.__name__}.{name}", f"{source.__name__}.{new}")
    return _renaming(getattr(source, new), _KEYWORDS_OF_OLD_NAMES.get(name))


def _attribute(owner: str, old: str, new: str) -> property:
    def read(self: Any) -> Any:
        _warn(f"{owner}.{old}", new)
        return _renaming(getattr(self, new), _KEYWORDS_OF_OLD_NAMES.get(old))

    def write(self: Any, value: Any) -> None:
        _warn(f"{owner}.{old}", new)
        setattr(self, new, value)

    return property(read, write)


def _accept_keywords(owner: Any, name: str, renames: dict[str, str]) -> None:
    member = vars(owner)[name]
    function = getattr(member, "__func__", member)
    wrapped = _renaming(function, renames)
    setattr(owner, name, wrapped if function is member else type(member)(wrapped))


def _renaming(function: Any, renames: dict[str, str] | None) -> Any:
    if not renames:
        return function

    @functools.wraps(function)
    def renaming(*args: Any, **keywords: Any) -> Any:
        for old in [old for old in keywords if old in renames]:
            _warn(f"The argument {old} of {function.__name__}", renames[old])
            keywords[renames[old]] = keywords.pop(old)
        return function(*args, **keywords)

    return renaming
