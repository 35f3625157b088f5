"""How a model is called, and where its attention can be taken over."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_5d.context.attention import attend
from torch_5d.context.sequences import depths
from torch_5d.context.sparse import attend_selected
from torch_5d.context.tokens import Tokens
from torch_5d.core import compat
from torch_5d.core.mesh import Axis
from torch_5d.core.patch import Change
from torch_5d.models.hf import quirks
from torch_5d.models.hf.seams import Seams


class Inputs(NamedTuple):
    """What a model's forward is given. The first three are [rows, length]."""

    ids: Tensor
    positions: Tensor | None  # None leaves them to the model
    padding: Tensor | None
    others: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Attention:
    """Exact attention over one microbatch's tokens, wherever they are."""

    tokens: Tokens
    rank: int  # Ranks that share a random stream hold different heads, which must not drop alike.

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`temperature` maps a query's place in its document to a factor. An indexer has `selected` keys."""
        if (temperature := options.pop("temperature", None)) is not None:
            q = (q * temperature(depths(self.tokens, q.transpose(1, 2)))[:, None, :, None]).to(q.dtype)
        if (selected := options.pop("selected", None)) is not None:
            own = {key: options[key] for key in ("scale", "sinks", "dropout")}
            return attend_selected(q, k, v, self.tokens, selected, seed=self.rank, **own)
        return attend(q, k, v, self.tokens, seed=self.rank, draws=True, **options)


class SdpaCalls(TorchFunctionMode):
    """Hands `F.scaled_dot_product_attention` to `attention`, unless the call brings a mask of its own."""

    def __init__(self, attention: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attention = attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
            call = dict(zip(names, args, strict=False)) | (kwargs or {})
            if call.get("attn_mask") is None and call["query"].ndim == 4:
                options = {"causal": call.get("is_causal", False), "scale": call.get("scale")}
                tensors = (call[name] for name in names[:3])
                return self.attention(*tensors, dropout=call.get("dropout_p", 0.0), **options)
        # Under a mode Dynamo cannot trace the method.
        return (torch.unflatten if func is Tensor.unflatten else func)(*args, **(kwargs or {}))


class ModelAdapter:
    """For a plain module: `model(input_ids)` returns logits, alone or first among other things."""

    verified = False  # Whether our tests vouch for its blocks, so that they need no trial run.
    takes_attention = True  # Whether our attention runs in place of the model's own, where it can.
    enters_by_token = True  # Whether tokens stay apart in what precedes the blocks.
    counts_from_zero = True  # Whether its own positions are 0, 1, 2 and so on. RoBERTa's are not.
    by_token = False  # Whether what precedes the blocks can run on a rank's own tokens alone.
    recurrent = False  # Whether layers read a document as one run of tokens, with its padding, as scans do.
    reads_longest = False  # Whether its rotary tables depend on the largest position.
    recomputes = False  # Whether it was told to recompute its blocks, which stages then do in its place.
    experts_per_token = 2  # Only for balancing stages.

    # What a block's run is like, for a family whose kernels we answer for.
    seams: Seams | None = None
    trial = False
    tp: Axis | None = None
    observer: Callable[..., None] | None = None

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.config = getattr(model, "config", None)
        self.apart: set[str] = set()  # modules that run on each document of a row alone
        self.position_tables: list[Any] = []  # embeddings that take positions, where the forward takes none
        self.arguments = list(inspect.signature(model.forward).parameters)

    def changes(self) -> list[Change]:
        """What lets a stage repeat the model's forward, and opens its attention to `bind`."""
        return quirks.changes(self.model)

    def run(self, inputs: Inputs) -> Any:
        ids, positions, padding, _ = inputs
        if positions is None:
            positions = torch.arange(ids.size(1), device=ids.device).expand_as(ids)
        mask = torch.ones_like(ids) if padding is None else (~padding).long()
        offered = {"position_ids": positions, "attention_mask": mask, "use_cache": False}
        return self.model(ids, **{name: value for name, value in offered.items() if name in self.arguments})

    def bind(self, argument: Any, attention: Callable[..., Tensor]) -> Any:
        """A block's argument, made to carry `attention` if that is how it gets to the attention call."""
        return argument

    def around_block(self, attention: Callable[..., Tensor] | None) -> contextlib.AbstractContextManager[Any]:
        """Where a block runs. `attention` is None if the model's own would compute the same."""
        return SdpaCalls(attention) if attention else contextlib.nullcontext()

    @staticmethod
    def logits(output: Any) -> Any:
        if isinstance(output, Mapping):
            return output.get("logits")
        return output.logits if hasattr(output, "logits") else compat.flatten(output)[0][0]

    def output(self, example: Any, loss: Tensor | None, logits: Tensor | None) -> Any:
        """What the parallel model returns when called, in the form of the model's own `example`."""
        if loss is not None or hasattr(example, "logits"):
            return SimpleNamespace(loss=loss, logits=logits)
        leaves, structure = compat.flatten(example)
        return compat.unflatten([logits if x is self.logits(example) else None for x in leaves], structure)
