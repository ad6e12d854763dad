import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ._options import OutputMode, ReductionType

seen_executors = []


class Error(Exception):
    pass


class _Tracing(TorchDispatchMode):
    """Watches one forward pass."""

    REFUSED = ("nonzero", "_local_scalar_dense", "masked_select", "scaled_dot_product")

    def reset(self, model):
        self.ipu, self.blocks, self.losses, self.checkpoints = 0, {}, [], []
        self.names = {p.data_ptr(): name for name, p in model.named_parameters()}
        self.placement, self.operations = {}, []
        return self

    def begin(self, user_id, ipu_id):
        if user_id in self.blocks:
            raise Error(f"block {user_id} appears twice")
        self.ipu = self.blocks[user_id] = ipu_id

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(word in operation.__name__ for word in self.REFUSED):
            raise Error(f"{operation} is not supported in forward")
        self.operations.append(operation.__name__)
        for value in args:
            if isinstance(value, torch.Tensor) and value.data_ptr() in self.names:
                self.placement[self.names[value.data_ptr()]] = self.ipu
        return operation(*args, **(kwargs or {}))


tracing = _Tracing()


def _signature(inputs):
    return [(value.shape, value.dtype) for value in inputs]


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
        if trains and options["accumulation"] < 2 * stages - 1:
            raise Error(f"{stages} stages need a gradientAccumulation of {2 * stages - 1}")
        if not trains and options["iterations"] < stages:
            raise Error(f"{stages} stages need {stages} deviceIterations")
        if reserved > 64 or (reserved & (reserved - 1) and not options.get("auto_round")):
            raise Error(f"{reserved} IPUs cannot be reserved")
        if trains and len(tracing.losses) != 1:
            raise Error("there must be exactly one final loss")
        if trains:
            twin = dict(zip(self._host.parameters(), self._device.parameters()))
            groups = self.seen_optimizer.param_groups
            groups = [{**group, "params": [twin[p] for p in group["params"]]} for group in groups]
            self._optimizer = self.seen_optimizer._on_device(groups, 0.0)
        if "offline" not in options:
            self.attachToDevice()

    def _micro_batches(self, args):
        count = 1
        for key in ("iterations", "accumulation", "replicas"):
            count *= self.seen_options[key]
        if any(len(value) % count or not value.is_contiguous() for value in args):
            raise Error(f"each input must be contiguous, with a multiple of {count} rows")
        args = [value.float() if value.is_floating_point() else value for value in args]
        return list(zip(*(value.chunk(count) for value in args)))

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
            self._random = [int(torch.randint(2**31, ()))]
        self._host_is_stale = True
        return torch.stack(losses) if self.seen_options["output"] is OutputMode.All else losses[-1]

    def _each(self, args):
        for part in self._micro_batches(args):
            tracing.reset(self._device)
            yield part

    def _train(self, parts):
        per_update, losses = len(parts) // self.seen_options["iterations"], []
        share = 1 / per_update if self.seen_options["reduction"] is ReductionType.Mean else 1
        limit = self.seen_optimizer.seen_fixed.get("max_grad_norm")
        for number, part in enumerate(parts, 1):
            losses.append(self._forward(part).detach())
            if tracing.operations != self._operations:
                raise Error("forward took another path than the compiled one")
            (tracing.losses[0] * share).backward()
            if number % per_update == 0:
                if limit is not None:
                    torch.nn.utils.clip_grad_norm_(self._device.parameters(), limit)
                self.seen_rates.append(max(group["lr"] for group in self._optimizer.param_groups))
                self._optimizer.step()
                self._optimizer.zero_grad()
                for host, device in zip(self._host.parameters(), self._device.parameters()):
                    device.data.copy_(device.data.to(host.dtype))
        return losses

    def setOptimizer(self, optimizer):
        described = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        if described != getattr(self, "_described", None):  # else nothing is sent
            self._described = self._sent = described

    def _take_sent(self):
        for group, sent in zip(self._optimizer.param_groups, self._sent):
            group.update(sent)
        self._sent = []

    def _read_optimizer(self):
        if self._attached:
            packed = copy.deepcopy(self._optimizer.state_dict())
            state = {
                f"{key}___{n}": v for n, own in packed["state"].items() for key, v in own.items()
            }
            rates = {
                f"lr___{n}": torch.tensor(g["lr"]) for n, g in enumerate(packed["param_groups"])
            }
            state = {name: value for name, value in state.items() if value is not None}
            self.seen_optimizer._saved = {"ipu_state": state, "ipu_param": rates}

    def _write_optimizer(self):
        """The saved learning rate wins, which is the less convenient of two possibilities."""
        self._take_sent()
        saved, packed = self.seen_optimizer._saved, self._optimizer.state_dict()
        if saved["ipu_state"] is not None:
            packed["state"] = {}
            for name, value in saved["ipu_state"].items():
                key, number = name.split("___")
                packed["state"].setdefault(int(number), {})[key] = value.clone()
            for group, rate in zip(packed["param_groups"], saved["ipu_param"].values()):
                group["lr"] = float(rate)
            self._optimizer.load_state_dict(packed)

    @property
    def rng_state(self):
        assert self._device is not None, "rng_state needs a compiled model"
        return self._random or [self.seen_options.get("seed", 0)]

    @rng_state.setter
    def rng_state(self, state):
        assert self._device is not None, "rng_state needs a compiled model"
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
