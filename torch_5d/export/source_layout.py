"""The source's tensors as pieces of the model's: the way in, walked backwards."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_5d.core.errors import PlanError
from torch_5d.models.hf import tensor_names
from torch_5d.weights.boxes import Window, extent
from torch_5d.weights.stored_tensor import StoredPiece, StoredTensor


def source_layout(
    skeleton: Any, tensors: Mapping[str, Sequence[Any]], shapes: Mapping[str, Sequence[int]]
) -> dict[str, StoredTensor]:
    """Each of the source's `tensors` that the model, whose own have these `shapes`, can give back.

    So an export has the source's names, whichever release of transformers or other tool wrote them.
    """
    stored = {key: StoredTensor.of("", key, dtype, shape) for key, (dtype, shape) in tensors.items()}
    state = {name: torch.empty(tuple(shape), device="meta") for name, shape in shapes.items()}
    try:
        read = {
            name: x for name, x in tensor_names.convert(skeleton, stored, state).items() if name in shapes
        }
    except PlanError:  # transformers' own reverse mapping is then the only way.
        return {}
    layout, pieces = {}, defaultdict(list)
    for name, one in read.items():
        if one.shape == tuple(shapes[name]):
            for piece in one.pieces:
                pieces[piece.key].append(_backwards(piece, name))
        elif one.pieces and one == stored[key := one.pieces[0].key]:  # It was resized.
            layout[key] = StoredTensor.of("", name, "", shapes[name])
        else:
            return {}
    for key, parts in pieces.items():
        if sum(math.prod(extent(part.place)) for part in parts) != math.prod(stored[key].shape):
            return {}
        layout[key] = StoredTensor(stored[key].shape, tuple(parts))
    order = {name: number for number, name in enumerate(shapes)}  # Neighbouring reads then share blocks.
    return dict(sorted(layout.items(), key=lambda item: order[item[1].pieces[0].key]))


def _backwards(piece: StoredPiece, name: str) -> StoredPiece:
    dims = piece.window.dims
    back = tuple(dims.index(dim) if dim in dims else None for dim in range(len(piece.window.box)))
    return StoredPiece("", name, "", Window(piece.place, back), piece.window.box)
