"""These only describe an optimizer. The executor runs its own, with what was sent to it."""

import torch

from . import _updates


class Optimizer(torch.optim.Optimizer):
    def _describe(self, params, per_group, **fixed):
        if not isinstance(per_group.get("betas", ()), tuple):
            raise TypeError("betas must be a tuple")
        for name, value in fixed.items():
            if name.endswith("accum_type") and value not in (None, torch.float16, torch.float32):
                raise TypeError(f"{name} must be float16 or float32")
        super().__init__(params, per_group)
        self.seen_fixed = fixed
        self._saved = {"ipu_state": None, "ipu_param": None}
        self._read_from_device = lambda: None

    def step(self, closure=None):
        raise AssertionError("step() never runs on the IPU")

    def state_dict(self):
        self._read_from_device()
        return {**self._saved, **super().state_dict()}

    def load_state_dict(self, state):
        if not ("ipu_state" in state and "ipu_param" in state):
            raise RuntimeError("Only IPU optimizer states can be loaded onto the IPU.")
        super().load_state_dict(state)
        self._saved = {key: state[key] for key in self._saved}


class SGD(Optimizer):
    def __init__(
        self, params, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=None,
        foreach=None, differentiable=None, loss_scaling=1.0, velocity_scaling=None,
        use_combined_accum=None, accum_type=None, velocity_accum_type=None, max_grad_norm=None,
    ):  # fmt: skip
        assert use_combined_accum is False, "the stand-in knows only torch's form of SGD"
        per_group = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        self._describe(
            params,
            per_group,
            loss_scaling=loss_scaling,
            accum_type=accum_type,
            max_grad_norm=max_grad_norm,
        )
        self._state_types = {"Accl1": velocity_accum_type}

    _update = staticmethod(_updates.sgd)


class AdamW(Optimizer):
    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, amsgrad=None,
        maximize=None, foreach=None, capturable=None, differentiable=None, fused=None,
        loss_scaling=1.0, bias_correction=True, accum_type=None,
        first_order_momentum_accum_type=None, second_order_momentum_accum_type=None,
        max_grad_norm=None,
    ):  # fmt: skip
        assert bias_correction and not amsgrad
        self._describe(
            params,
            {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            loss_scaling=loss_scaling,
            accum_type=accum_type,
            first_order_momentum_accum_type=first_order_momentum_accum_type,
            max_grad_norm=max_grad_norm,
        )
        self._state_types = _adam_types(
            first_order_momentum_accum_type, second_order_momentum_accum_type
        )

    _update = staticmethod(_updates.adam)


class LAMB(Optimizer):
    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01,
        bias_correction=True, loss_scaling=1.0, max_weight_norm=65500.0, accum_type=None,
        first_order_momentum_accum_type=None, second_order_momentum_accum_type=None,
    ):  # fmt: skip
        per_group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        per_group["max_weight_norm"] = max_weight_norm
        assert bias_correction
        self._describe(params, per_group, loss_scaling=loss_scaling, accum_type=accum_type)
        self._state_types = _adam_types(
            first_order_momentum_accum_type, second_order_momentum_accum_type
        )

    _update = staticmethod(_updates.adam)


def _adam_types(first, second):
    return {"Accl1": first, "Accl2": second, "Step": torch.float32}
