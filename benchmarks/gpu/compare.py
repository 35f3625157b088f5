"""How far results are from exact ones. What is not a number is as far as can be."""

import math

import torch

ALLOWED = {torch.float32: 1e-4, torch.float16: 4e-2, torch.bfloat16: 4e-2, "fp8": 0.2}  # of a tensor's norm


def _error(ours, exact):
    if ours.shape != exact.shape:
        return math.inf
    exact = exact.detach().to(ours.device, torch.float64)
    distance, size = float((ours.detach().double() - exact).norm()), float(exact.norm())
    if not math.isfinite(distance):
        return math.inf
    return distance / size if size else math.inf if distance else 0.0


def worst_error(pairs, allowed):
    """Over `pairs`, which has (ours, exact) for each name. It raises if that is more than `allowed`."""
    errors = {name: _error(*pair) for name, pair in pairs.items()}
    worst = max(errors, key=errors.get)
    if errors[worst] > allowed:
        raise AssertionError(
            f"{worst} is off by {errors[worst]:.3g} of its norm, and {allowed:g} is allowed."
        )
    return errors[worst]


def both_passes(function, inputs, dtype):
    """Each result of `function`, then each input's gradient. The results' gradients fit in bf16."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    results = function(*leaves)
    results = list(results) if isinstance(results, tuple) else [results]
    generator = torch.Generator(leaves[0].device).manual_seed(1)
    grads = [torch.randn(y.shape, generator=generator, device=y.device).add(0.5).bfloat16() for y in results]
    found = torch.autograd.grad(results, leaves, [g.to(y.dtype) for g, y in zip(grads, results, strict=True)])
    names = [f"result {i}" for i in range(len(results))] + [f"gradient {i}" for i in range(len(found))]
    return dict(zip(names, (*results, *found), strict=True))


def against_formula(ours, formula, inputs, allowed):
    """`ours` in the dtype of `inputs`, and `formula` in fp64."""
    found, exact = both_passes(ours, inputs, inputs[0].dtype), both_passes(formula, inputs, torch.float64)
    if wrong := [name for name, x in found.items() if x.dtype != inputs[0].dtype]:
        raise AssertionError(f"{wrong[0]} is in {found[wrong[0]].dtype}, not in {inputs[0].dtype}.")
    return worst_error({name: (found[name], exact[name]) for name in exact}, allowed)
