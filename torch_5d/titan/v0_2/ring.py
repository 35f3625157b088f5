"""Our attention in the place of a block's `inner_attention`."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard

from torch_5d.context import unshard
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.titan import release
from torch_5d.titan.settings import Settings
from torch_5d.titan.v0_2.families import family_of, settings_of


@dataclass
class Masks:
    """Describes a microbatch to all of its layers, through the model's `attention_masks` argument."""

    group: ProcessGroup | None
    settings: Settings
    end: int | None  # the token that ends a document, if documents do not see each other
    plain: dict[int, Tokens] = field(default_factory=dict)

    def added(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`args` holds this rank's share of the token ids."""
        ids = args[0]
        length = ids.size(1) * (self.group.size() if self.group else 1)
        if self.end is None:
            if length not in self.plain:
                self.plain[length] = self.settings.tokens(self.group, length)
            return kwargs | {"attention_masks": self.plain[length]}
        ends = (unshard(ids, self.group, 1) if self.group else ids).cpu().eq(self.end).long()
        return kwargs | {"attention_masks": self.settings.tokens(self.group, length, ends.cumsum(1) - ends)}


def is_needed(args: Any, dims: Any) -> bool:
    """Also under `tp` on a CPU, whose attention kernel takes no DTensors."""
    documents = (args.attn_type, args.attn_mask_type) == ("sdpa", "block_causal")
    return bool(dims.cp_enabled or documents or (dims.tp_enabled and release.device_type() == "cpu"))


def masks_of(args: Any, dims: Any, job: Any) -> Masks | None:
    if not is_needed(args, dims):
        return None
    end = None
    if args.attn_mask_type == "block_causal":
        end = family_of(job).package.get_train_spec().build_tokenizer_fn(job).eos_id
    return Masks(dims.get_mesh("cp").get_group() if dims.cp_enabled else None, settings_of(job), end)


class RingForward(nn.Module):
    tokens: Tokens

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, enable_gqa: bool = False
    ) -> Tensor:
        return attend(_heads(q), _heads(k), _heads(v), self.tokens, scale=scale)


def _heads(x: Tensor) -> Tensor:
    return x.redistribute(placements=[Shard(1)]).to_local() if isinstance(x, DTensor) else x


def _take_masks(attention: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The module gives its `inner_attention` no mask. No other microbatch runs between here and there."""
    x, rotary, attention.inner_attention.tokens, positions = args
    return x, rotary, None, positions


def apply(model: Any) -> None:
    for block in model.layers.values():
        block.attention.inner_attention = RingForward()
        block.attention.register_forward_pre_hook(_take_masks)
