"""How a model from transformers is called, and the seam in its attention."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.context.tokens import Tokens
from torch_5d.core import compat, hf_compat, hook_reach
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change, patched
from torch_5d.models.adapter import Attention, Inputs, ModelAdapter
from torch_5d.models.hf import indexers, masks, quirks, recurrent, seams, shared_states
from torch_5d.models.hf.masks import MaskRule
from torch_5d.models.hf.seams import Seams, Situation
from torch_5d.models.hf.structure import Task

OURS = "torch_5d"


def unexpanded(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """In the place of a latent attention layer's `expand_kv`."""
    return latent, rotary


def _selected(selection: indexers.SelectedKeys, length: int) -> tuple[Tensor | None, MaskRule]:
    """A selection carries no attention, so that is the block's."""
    now = seams.situation()
    assert now is not None
    if now.stand_in or (now.trial and now.attention is None):
        return None, MaskRule(True, None, now.attention)
    return selection.of_group(), MaskRule(True, None, now.attention or Attention(Tokens(None, length), 0))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    selected = None
    if isinstance(attention_mask, indexers.SelectedKeys) and not softcap:
        selected, attention_mask = _selected(attention_mask, query.size(2))
        others.pop("indices", None)
    unknown = [name for name, x in others.items() if isinstance(x, Tensor) and name != "position_ids"]
    if unknown or not isinstance(mask := attention_mask, MaskRule):
        what = f"passes {', '.join(unknown)} to its attention" if unknown else "builds its own attention mask"
        raise PlanError(f"{type(module).__name__} {what}, which torch-5d's attention does not support.")
    up = None
    if getattr(module, "expand_kv", None) is unexpanded:
        hooked = hook_reach.includes(hook_reach.HookReach.BLOCKS) or compat.has_hooks(module.kv_b_proj)
        if mask.attention is None or hooked:
            key, value = type(module).expand_kv(module, key, value)
        else:
            up = module.kv_b_proj.weight
    if mask.attention is None:  # A trial run, in which only shapes matter.
        out = F.scaled_dot_product_attention(query, key, value, scale=scaling, enable_gqa=True)
        out = out if s_aux is None else out + s_aux[:, None, None]
    else:
        options: dict[str, Any] = {"causal": mask.causal, "window": mask.window, "scale": scaling}
        extras = {"chunk": mask.chunk, "selected": selected, "temperature": quirks.temperature(module)}
        options |= {key: x for key, x in extras.items() if x is not None}
        out = mask.attention(
            query, key, value, softcap=softcap, dropout=dropout, sinks=s_aux, up=up, **options
        )
    return out.transpose(1, 2).contiguous(), None


def _placed(table: Callable[..., Tensor], positions: Any, *args: Any, **kwargs: Any) -> Tensor:
    """BART's table of positions, and its kin's, takes one row of them."""
    return table(*args, **kwargs | {"position_ids": positions.flatten()}).reshape(*positions.shape, -1)


class TransformersAdapter(ModelAdapter):
    """`attention` names the implementation that the model is to use. None leaves it its own."""

    def __init__(self, model: Any, attention: str | None, task: Task, embedding: nn.Module) -> None:
        super().__init__(model)
        self.attention, self.task, self.embedding = attention, task, embedding
        self.takes_attention = attention == OURS
        ours = masks.HANDLERS | indexers.HANDLERS if self.takes_attention else {}
        self.seams: Seams = Seams(model, recurrent.HANDLERS | indexers.TRIAL_HANDLERS | ours)
        self.recurrent = bool(self.seams)  # until trials know better
        if "position_ids" not in self.arguments and task is Task.NEXT:
            tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
            self.position_tables = [
                x for x in tables if "position_ids" in inspect.signature(x.forward).parameters
            ]
        config = model.config.get_text_config()
        self.width = getattr(config, "hidden_size", 0)
        rope = str(getattr(config, "rope_parameters", None))
        self.recomputes = any(vars(module).get("gradient_checkpointing") for module in model.modules())
        self.reads_longest = "dynamic" in rope or "longrope" in rope
        self.experts_per_token = getattr(config, "num_experts_per_tok", None) or self.experts_per_token

    def changes(self) -> list[Change]:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(OURS, _attention)
        AttentionMaskInterface.register(OURS, masks.rule_of)
        # On copies, because other models may have been built from the same config.
        copies: dict[int, Any] = {}
        changes = super().changes() + shared_states.changes(self.model)
        if self.takes_attention:
            changes += indexers.changes(self.model) + quirks.without_counting(self.model)
        for module in self.model.modules():
            for switch in filter(vars(module).get, ("gradient_checkpointing", hf_compat.USES_KERNELS)):
                changes.append((vars(module), switch, False))
            if hf_compat.names_attention(config := vars(module).get("config")):
                if id(config) not in copies:
                    copies[id(config)] = copy.deepcopy(config)
                    if self.attention:
                        hf_compat.set_attention(copies[id(config)], self.attention)
                    if getattr(config, "output_router_logits", False):
                        copies[id(config)].output_router_logits = False
                    text = copies[id(config)].get_text_config()
                    if self.task is Task.LAST and getattr(text, "pad_token_id", 0) is None:
                        text.pad_token_id = -1  # With none, the model refuses the two rows of a trace.
                changes.append((vars(module), "config", copies[id(config)]))
        return changes

    def run(self, inputs: Inputs) -> Any:
        ids, positions, padding, others = inputs
        if self.task is Task.IMAGE:
            return self._look(ids, others)
        caches = self.task is Task.NEXT or "use_cache" in self.arguments
        named = {"input_ids": ids, **others} | ({"use_cache": False} if caches else {})
        if positions is not None and "position_ids" in self.arguments:
            named["position_ids"] = positions
        if padding is not None:
            named["attention_mask"] = (~padding).long()
        elif self.takes_attention:  # Or transformers would take zig-zag positions for packed documents.
            named["attention_mask"] = torch.ones_like(ids)
        tables = self.position_tables if positions is not None else ()
        placing = [(vars(table), "forward", partial(_placed, table.forward, positions)) for table in tables]
        with self.around_block(None), patched(placing):
            return self.model(**named, return_dict=True)

    def _look(self, ids: Tensor, images: dict[str, Tensor]) -> Any:
        """With no images, noise stands in for their patches, which can then be of any number."""
        if images:
            return self.model(**images, return_dict=True)
        dtype = next(self.embedding.parameters()).dtype
        patches = torch.randn(*ids.shape, self.width, dtype=dtype, device=ids.device)
        with patched([(vars(self.embedding), "forward", lambda *_, **__: patches)]):
            return self.model(patches.new_zeros(len(ids), 1, 1, 1), return_dict=True)

    def bind(self, argument: Any, attention: Callable[..., Tensor]) -> Any:
        return (
            dataclasses.replace(argument, attention=attention) if isinstance(argument, MaskRule) else argument
        )

    def around_block(self, attention: Callable[..., Tensor] | None) -> contextlib.AbstractContextManager[Any]:
        if not (self.seams or self.apart):
            return contextlib.nullcontext()
        tokens = attention.tokens if isinstance(attention, Attention) else None
        stand_in = attention is not None and tokens is None
        packed = tokens is not None and tokens.documents.ids is not None
        now = Situation(attention, tokens, stand_in, self.trial, self.tp, self.observer, packed)
        return self.seams.open(now)

    def output(self, example: Any, loss: Tensor | None, logits: Tensor | None) -> Any:
        return type(example)(loss=loss, logits=logits)
