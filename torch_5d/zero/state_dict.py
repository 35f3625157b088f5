"""Keeps `state_dict()` from passing off a tensor in the ranks' order as the original."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from torch_5d.core.shard_spec import ShardLayout
from torch_5d.zero.weight import Weight


def refuse_to_gather(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "This weight is fused or cut unevenly under tensor parallelism, so its shards side by side are not "
        "the original tensor. Use torch_5d.full_state_dict(model), save or export_hf."
    )


torch.serialization.add_safe_globals([refuse_to_gather])  # A pickled state carries it.


def _in_original_order(layout: ShardLayout) -> bool:
    cuts = [cut for cut, _, _ in layout.cuts if cut]
    starts = [[span.start for spans in cut.ranges for span in spans if span] for cut in cuts]
    return layout.dtensor_shape == layout.shape and all(each == sorted(each) for each in starts)


def _mark(key: str, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    if (x := state.get(prefix + key)) is not None and not isinstance(x, nn.Parameter):
        vars(x)["redistribute"] = refuse_to_gather  # which `full_tensor` and DCP's full state both call


def guard(weights: Sequence[Weight]) -> None:
    for weight in weights:
        for module, key in () if _in_original_order(weight.layout) else weight.slots:
            module.register_state_dict_post_hook(partial(_mark, key))
