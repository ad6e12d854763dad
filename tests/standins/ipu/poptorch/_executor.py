import collections
import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import _devices, _updates
from ._options import OutputMode, ReductionType

seen_executors = []
_executables = {}  # the cache on disk: (folder, hash) -> the program, with its constants


class Error(Exception):
    pass


class _Tracing(TorchDispatchMode):
    """Watches one forward pass."""

    REFUSED = ("nonzero", "_local_scalar_dense", "masked_select", "scaled_dot_product")

    def reset(self, model):
        self.ipu, self.blocks, self.losses, self.checkpoints = 0, {}, [], []
        self.names = {p.data_ptr(): name for name, p in model.named_parameters()}
        self.placement, self.operations = {}, []
        self.gathers = collections.defaultdict(list)  # by IPU and shapes, the strays before each
        self.strays = 0
        return self

    def begin(self, user_id, ipu_id):
        if user_id in self.blocks:
            raise Error(f"block {user_id} appears twice")
        self.ipu = self.blocks[user_id] = ipu_id

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(word in operation.__name__ for word in self.REFUSED):
            raise Error(f"{operation} is not supported in forward")
        name = operation.__name__.partition(".")[0]
        only_max = name == "clamp_max" or (name == "clamp" and args[1] is None)
        if only_max and args[0].data_ptr() in self.names:
            # clampHandler asks the node of its input for its only output. A parameter's has many.
            raise Error("outputs_.size() == 1 INTERNAL ASSERT FAILED")
        self._check_grouping(name, args)
        self.operations.append(operation.__name__)
        for value in args:
            if isinstance(value, torch.Tensor) and value.data_ptr() in self.names:
                self.placement[self.names[value.data_ptr()]] = self.ipu
        result = operation(*args, **(kwargs or {}))
        if name == "log_sigmoid_forward":  # logSigmoidHandler takes the log of the sigmoid
            return args[0].sigmoid().log(), result[1]
        return result

    def _check_grouping(self, name, args):
        """groupGatherNodes merges an IPU's gathers of one shape, and reorders what lies between.

        The handlers of clamp_min and clamp_max leave a node outside the graph, which cannot be
        ordered. In a Swin, that is reached from the third such gather on.
        """
        self.strays += name in ("clamp_min", "clamp_max")
        if name == "embedding":
            before = self.gathers[self.ipu, args[0].shape, args[1].shape]
            before.append(self.strays)
            if len(before) >= 3 and before[-1] > before[1]:
                raise Error("groupGatherNodes: INTERNAL ASSERT FAILED")


tracing = _Tracing()


def _signature(inputs):
    """PopTorch takes tensors and tuples of them, and warns that it supports dicts only in part."""
    return [_signature(v) if isinstance(v, tuple) else (v.shape, v.dtype) for v in inputs]


def _cut(value, count):
    """Cut a tensor, or each tensor of a tuple, into that many micro-batches."""
    if isinstance(value, tuple):
        return list(zip(*(_cut(part, count) for part in value)))
    if len(value) % count or not value.is_contiguous():
        raise Error(f"each input must be contiguous, with a multiple of {count} rows")
    return (value.float() if value.is_floating_point() else value).chunk(count)


class PoplarExecutor:
    """Half precision is float32 arithmetic on weights that are rounded after each update."""

    def __init__(self, model, options, optimizer):
        options.seen_values["frozen"] = True
        self.seen_options, self.seen_optimizer = options.seen_values, optimizer
        self.seen_rates, self._host, self._device, self._attached = [], model, None, False
        self._host_is_stale, self._random = False, None
        if optimizer is None and self.seen_options["accumulation"] != 1:
            raise Error("inference needs a gradientAccumulation of 1")
        if optimizer is not None:
            if "state_dict" in vars(model):
                raise Error("the model is wrapped already")
            model.state_dict = self._state_dict
            optimizer._read_from_device = self._read_optimizer
            self._sent, self._described = None, None
            self.setOptimizer(optimizer)
        seen_executors.append(self)

    def _state_dict(self):
        if self._host_is_stale:
            self.copyWeightsToHost()
        return type(self._host).state_dict(self._host)

    def compile(self, *args, **kwargs):
        assert not kwargs and self._device is None
        options, trains = self.seen_options, self.seen_optimizer is not None
        hook = vars(self._host).pop("state_dict", None)
        self._device = copy.deepcopy(self._host).float()  # which also freezes train() or eval()
        if hook:
            self._host.state_dict = hook
        self._inputs, self.seen_training_flag = _signature(args), self._host.training
        self._forward(self._micro_batches(args)[0])
        self._operations = tracing.operations
        self.seen_placement, self.seen_checkpoints = tracing.placement, tracing.checkpoints

        ipus = [0, *tracing.blocks.values()]
        stages = 1 + sum(a != b for a, b in zip(ipus, ipus[1:]))
        reserved = (max(ipus) + 1) * options["replicas"]
        numbers = {0, *(options["strategy"]._stage(*block) for block in tracing.blocks.items())}
        if numbers != set(range(len(numbers))):
            raise Error(f"pipeline stages are missing from {numbers}")
        if trains and options["accumulation"] < 2 * stages - 1:
            raise Error(f"{stages} stages need a gradientAccumulation of {2 * stages - 1}")
        if not trains and options["iterations"] < stages:
            raise Error(f"{stages} stages need {stages} deviceIterations")
        if reserved > 64 or (reserved & (reserved - 1) and not options.get("auto_round")):
            raise Error(f"{reserved} IPUs cannot be reserved")
        if trains and len(tracing.losses) != 1:
            raise Error("there must be exactly one final loss")
        if _devices.emulated(options) and "offline" in options:
            raise Error("useOfflineIpuTarget not supported for the IPU model")
        self.seen_target = _devices.target(options, reserved)
        self.seen_warnings = [
            f"Type coerced from Long to Int for {name}"
            for name, buffer in self._host.named_buffers()
            if buffer.dtype == torch.int64
        ]
        self._use_cache()
        if trains:
            self._lay_out_optimizer()
        if "offline" not in options:
            self.attachToDevice()

    def _use_cache(self):
        """PopART's hash has the operators, shapes, types and device, but no constant's value."""
        folder, self.seen_cache_hit = self.seen_options.get("cache"), False
        if folder and _devices.emulated(self.seen_options):
            self.seen_warnings.append("enableExecutableCaching doesn't work with the IPU model")
        elif folder:
            weights = _signature(self._host.parameters())
            key = folder, repr((self._operations, self._inputs, weights, self.seen_target))
            self.seen_cache_hit = key in _executables
            self._device = copy.deepcopy(_executables.setdefault(key, self._device))

    def _lay_out_optimizer(self):
        names = {weight: name for name, weight in self._host.named_parameters()}
        optimizer, weights = self.seen_optimizer, dict(self._device.named_parameters())
        self._groups = [{} for _ in optimizer.param_groups]
        self._fixed = dict(optimizer.seen_fixed)
        self._weights = [
            (names[weight], weights[names[weight]], settings)
            for group, settings in zip(optimizer.param_groups, self._groups)
            for weight in group["params"]
        ]
        self._state = {
            f"{kind}___{name}": torch.zeros(() if kind == "Step" else weight.shape, dtype=dtype)
            for name, weight, _ in self._weights
            for kind, dtype in optimizer._state_types.items()
        }

    def _micro_batches(self, args):
        count = 1
        for key in ("iterations", "accumulation", "replicas"):
            count *= self.seen_options[key]
        return _cut(tuple(args), count)

    def _forward(self, inputs):
        with tracing.reset(self._device):
            return self._device(*inputs)

    def __call__(self, *args, **kwargs):
        if "offline" in self.seen_options:
            raise Error("an offline target cannot run")
        if self._device is None:
            self.compile(*args, **kwargs)
        if _signature(args) != self._inputs:
            raise Error(f"compiled for {self._inputs}, called with {_signature(args)}")
        if not self._attached:
            self.attachToDevice()
        if self.seen_optimizer is None:
            with torch.no_grad():
                return torch.cat([self._device(*part) for part in self._each(args)])
        self._take_sent()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.rng_state[0])
            losses = self._train(self._micro_batches(args))
            self._random = torch.randint(2**31, (1 + self.seen_target[1],)).tolist()
        self._host_is_stale = True
        return torch.stack(losses) if self.seen_options["output"] is OutputMode.All else losses[-1]

    def _each(self, args):
        for part in self._micro_batches(args):
            tracing.reset(self._device)
            yield part

    def _train(self, parts):
        per_update, losses = len(parts) // self.seen_options["iterations"], []
        share = 1 / per_update if self.seen_options["reduction"] is ReductionType.Mean else 1
        for number, part in enumerate(parts, 1):
            losses.append(self._forward(part).detach())
            if tracing.operations != self._operations:
                raise Error("forward took another path than the compiled one")
            _updates.unguard_norms(tracing.losses[0])
            (tracing.losses[0] * share).backward()
            if number % per_update == 0:
                self._update()
        return losses

    @torch.no_grad()
    def _update(self):
        self.seen_rates.append(max(group["lr"] for group in self._groups))
        state = {name: value.float() for name, value in self._state.items()}
        self.seen_optimizer._update(self._weights, state, self._fixed)
        for name, value in state.items():
            self._state[name].copy_(value)
        for host, device in zip(self._host.parameters(), self._device.parameters()):
            device.copy_(device.to(host.dtype))
        self._device.zero_grad()

    def setOptimizer(self, optimizer):
        described = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        if described != self._described:  # else nothing is sent
            self._described = self._sent = described

    def _take_sent(self):
        if self._sent:
            self._fixed.update(self.seen_optimizer.seen_fixed)
        for group, sent in zip(self._groups, self._sent):
            group.update(sent)
        self._sent = []

    def _parameters(self):
        """The streams of hyper-parameters, each with where the device keeps it."""
        half = next(self._host.parameters()).dtype == torch.half
        yield "lossScaling_FLOAT16" if half else "lossScaling_FLOAT", self._fixed, "loss_scaling"
        for number, group in enumerate(self._groups):
            yield f"lr___{number}", group, "lr"

    def _read_optimizer(self):
        if self._attached:
            self.seen_optimizer._saved = {
                "ipu_state": copy.deepcopy(self._state),
                "ipu_param": {name: torch.tensor(at[key]) for name, at, key in self._parameters()},
            }

    def _write_optimizer(self):
        """The saved hyper-parameters win, which is the less convenient of two possibilities."""
        self._take_sent()
        saved = self.seen_optimizer._saved
        if saved["ipu_state"] is not None:
            for name, value in self._state.items():
                value.copy_(_updates.read_from_address(saved["ipu_state"][name], value))
            for name, at, key in self._parameters():
                at[key] = float(saved["ipu_param"].get(name, at[key]))

    @property
    def rng_state(self):
        assert self._device is not None, "rng_state needs a compiled model"
        return self._random or [self.seen_options.get("seed", 0)]

    @rng_state.setter
    def rng_state(self, state):
        assert self._device is not None, "rng_state needs a compiled model"
        if len(state) not in (1, 1 + self.seen_target[1]):  # the seed, then each IPU's state
            raise Error(f"Devicex::setRngStateValue received rngState of size {len(state) - 1}")
        self._random = list(state)

    def isAttachedToDevice(self):
        return self._attached

    def attachToDevice(self):
        if any(executor._attached for executor in seen_executors):
            raise Error("the IPUs are in use")
        self._attached = True
        self.copyWeightsToDevice()
        if self.seen_optimizer is not None:
            self._write_optimizer()

    def detachFromDevice(self):
        if not self._attached:
            raise Error("Device is not attached")
        if self.seen_optimizer is not None:
            self.copyWeightsToHost()
            self._read_optimizer()
        self._attached = False

    def _copy(self, source, target):
        if not self._attached:
            raise Error("Device is not attached")
        for old, new in zip(target.parameters(), source.parameters()):
            old.data.copy_(new.data)

    def copyWeightsToDevice(self):
        self._copy(self._host, self._device)

    def copyWeightsToHost(self):
        self._copy(self._device, self._host)
        self._host_is_stale = False

    def destroy(self):
        self._attached = False
