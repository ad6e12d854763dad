"""What the device does with a gradient, by the equations in PopART's sgd.hpp and adam.hpp.

Each takes the weights with their groups' settings, and the state by PopART's names, in float32.
"""

import torch


def _clipped(tensors, limit):
    if limit is None:
        return tensors
    norm = torch.cat([tensor.flatten() for tensor in tensors]).norm()
    return [tensor * limit / norm.clamp(min=limit) for tensor in tensors]


def sgd(weights, state, fixed):
    """The velocity carries the loss scale, and it is the update that is clipped."""
    scale, updates = fixed["loss_scaling"], []
    for name, weight, group in weights:
        grad = scale * (weight.grad + group["weight_decay"] * weight)
        velocity = state[f"Accl1___{name}"].mul_(group["momentum"]).add_(grad)
        updates.append(grad + group["momentum"] * velocity if group["nesterov"] else velocity)
    for (_, weight, group), update in zip(weights, _clipped(updates, fixed["max_grad_norm"])):
        weight -= group["lr"] / scale * update


def adam(weights, state, fixed):
    """With a `max_weight_norm` above 0, it is LAMB."""
    grads = _clipped([weight.grad for _, weight, _ in weights], fixed.get("max_grad_norm"))
    for (name, weight, group), grad in zip(weights, grads):
        (beta1, beta2), step = group["betas"], float(state[f"Step___{name}"].add_(1))
        first = state[f"Accl1___{name}"].mul_(beta1).add_((1 - beta1) * grad)
        second = state[f"Accl2___{name}"].mul_(beta2).add_((1 - beta2) * grad**2)
        update = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + group["eps"])
        update += group["weight_decay"] * weight
        trusted = weight.norm().clamp(max=group.get("max_weight_norm", 0))
        ratio = trusted / update.norm() if trusted and update.any() else 1
        weight -= group["lr"] * ratio * update


def unguard_norms(loss):
    """ReduceL2GradOpx divides by the norm even where it is 0, which torch does not."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        if node.name().startswith(("LinalgVectorNormBackward", "NormBackward")):
            assert node._saved_keepdim, "the stand-in knows no other norm"
            direction = node._saved_self.detach() / node._saved_result.detach()
            node.register_hook(lambda _, grads, direction=direction: (grads[0] * direction,))


def read_from_address(saved, like):
    """PopTorch checks neither type nor size. Here, what lies past the end is zero."""
    memory = torch.zeros(like.numel() * like.element_size(), dtype=torch.uint8)
    found = saved.flatten().view(torch.uint8)[: len(memory)]
    memory[: len(found)] = found
    return memory.view(like.dtype).reshape(like.shape)
