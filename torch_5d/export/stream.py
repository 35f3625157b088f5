"""`stream_weights`: an export that goes to every rank's memory, a tensor at a time, and not to files."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_5d.checkpoint.local_state import LocalState, local_state_of
from torch_5d.core import mesh
from torch_5d.core.comm import collectives
from torch_5d.core.shard_spec import Box
from torch_5d.export import folder
from torch_5d.export.exported_files import Exported, Output, Trained
from torch_5d.export.merged import merged
from torch_5d.model import program_of, watched
from torch_5d.models.hf import peft_files
from torch_5d.weights import carried
from torch_5d.weights.boxes import extent, overlap, within

_WORD = torch.long


def stream_weights(
    model: Any, *, dtype: torch.dtype | None = None, original_format: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """Yields each name of an export with its whole tensor, on the model's device. Adapters are merged.

    All ranks go through it together, and each gets tensors of its own. Without `original_format`, names and
    shapes are those of the plain model's `state_dict()`, with a tied weight under its first name alone.
    """
    program_of(model)
    folder.check_arguments(dtype, folder.SHARD_BYTES)
    own = local_state_of(model)
    trained = _on_ranks(model, own)
    if peft_files.is_peft(own.module):
        trained = merged(trained)
    exported = Exported(trained, dtype, folder.SHARD_BYTES, force=False)
    outputs = {key: output for file in exported.weights.values() for key, output in file.items()}
    outputs = outputs if original_format else exported.as_in_memory()
    return ((key, _whole(output, own.device)) for key, output in outputs.items())


def _on_ranks(model: Any, own: LocalState) -> Trained:
    """Reading from it is a collective."""
    tiled = carried.of(own.module).unused_tensors()
    forms = {name: (x.dtype, x.shape) for name, x in tiled.items()}
    forms |= {name: (x.dtype, x.layout.shape) for x in own.held for name in x.names}
    tiled |= {name: x.tiled(x.tensor) for x in own.held if x.tensor is not None for name in x.names}

    def read(name: str, box: Box) -> Tensor:
        """One rank writes each byte and the others leave it zero, so a sum of integers keeps every bit."""
        dtype, count = forms[name][0], math.prod(extent(box))
        words = torch.zeros(-(-count * dtype.itemsize // _WORD.itemsize), dtype=_WORD, device=own.device)
        out = words.view(dtype)[:count].view(extent(box))
        for place, tile in tiled[name].tiles if name in tiled else ():
            if (both := overlap(place, box)) is not None:
                out[within(both, box)] = tile.detach()[within(both, place)]
        with watched(model, "stream_weights"):
            collectives.start_sum([words], mesh.world()).wait()
        return out

    trained = folder.described(own, forms, read)
    trained.classes, trained.device = (type(peft_files.base(own.module)), type(own.config)), own.device
    return trained


@torch.no_grad()
def _whole(output: Output, device: torch.device) -> Tensor:
    dtype, shape = output.form
    out, filled = torch.empty(math.prod(shape), dtype=dtype, device=device), 0
    for slab in output.slabs():
        out[filled : (filled := filled + slab.numel())] = slab.flatten()
    return out.view(tuple(shape))
