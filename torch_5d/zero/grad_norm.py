"""The norm of the whole model's gradient, each number counted once."""

import torch
from torch import Tensor

from torch_5d.core import compat, mesh
from torch_5d.core.comm import collectives
from torch_5d.zero.engine import ZeroEngine

_RUN = 2**16  # The CPU kernel sums in one fp32 pass, and is 0.1% off on a tensor of some millions.


def clip_(zero: ZeroEngine, max_norm: float) -> Tensor:
    """Scales the gradients as `torch.nn.utils.clip_grad_norm_` does, and returns their norm before that."""
    grads, counted = [], []
    dtype = torch.float64 if any(w.dtype == torch.float64 for w in zero.everything) else torch.float32
    for weight in zero.weights:
        if weight.parameter is not None and weight.parameter.grad is not None:
            grads.append(grad := compat.local(weight.parameter.grad))
            counted += [grad[piece.local] for piece in weight.canonical_pieces]
    if counted and counted[0].is_cpu:
        counted = [run for x in counted for run in x.reshape(-1).split(_RUN)]
    total = torch.zeros((), dtype=torch.float64, device=zero.axes.device)
    if counted:
        total += torch.stack(compat.norms(counted, dtype)).double().square().sum().to(total.device)
    collectives.start_sum([total], mesh.world()).wait()
    norm = total.sqrt().to(dtype)
    if grads and max_norm != float("inf"):
        compat.scale_(grads, (max_norm / (norm + 1e-6)).clamp(max=1.0).to(grads[0].device))
    return norm
