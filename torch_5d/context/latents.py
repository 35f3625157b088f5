"""MLA's keys and values as their latents, which are what travels.

For each token a latent has `rank` numbers, and a rotary key that all heads share. The weight `up` makes
from the first each head's other key features and its values: [heads x (key size - rotary + v size), rank].
Tensors are [rows, tokens, heads, size], and the latents have one head.
"""

import torch
from torch import Tensor

from torch_5d.kernels.attention.call import Gradients, wide


def value_size(q: Tensor, rotary: Tensor, up: Tensor) -> int:
    return up.shape[0] // q.shape[2] - (q.shape[3] - rotary.shape[3])


def expand(q: Tensor, latent: Tensor, rotary: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values for the heads of `q`."""
    heads, plain = q.shape[2], q.shape[3] - rotary.shape[3]
    both = (latent.squeeze(2) @ up.T).unflatten(2, (heads, -1))
    return torch.cat([both[..., :plain], rotary.expand(-1, -1, heads, -1)], 3), both[..., plain:]


def contract(dk: Tensor, dv: Tensor, latent: Tensor, rotary: Tensor, up: Tensor) -> Gradients:
    """The gradients of `latent`, `rotary` and `up`, from those of their keys and values."""
    plain = dk.shape[3] - rotary.shape[3]
    both = torch.cat([dk[..., :plain], dv], 3).to(up.dtype).reshape(-1, up.shape[0])
    d_rotary = dk[..., plain:].sum(2, keepdim=True, dtype=wide(dk))
    return (both @ up).view(latent.shape), d_rotary, both.T @ latent.reshape(-1, up.shape[1])
