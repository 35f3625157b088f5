"""Finds the parts of any model in transformers, from what its class declares and from its modules."""

import enum
import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torch_5d.core import hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.names import inside
from torch_5d.core.patch import is_from
from torch_5d.models.auxiliary import AuxiliaryLoss
from torch_5d.models.hf import quirks
from torch_5d.models.spec import ModelSpec
from torch_5d.models.trace.stubs import close, on_random_weights


class Task(enum.Enum):
    """What a label is about."""

    NEXT = "the next token"
    TOKEN = "its own token"
    ROW = "a row of tokens"
    LAST = "a row, which its last token scores"
    IMAGE = "an image"

    @property
    def shift(self) -> int:
        """How far a label lies after the place that predicts it."""
        return int(self is Task.NEXT)

    @property
    def by_row(self) -> bool:
        return self.pooled or self is Task.LAST

    @property
    def pooled(self) -> bool:
        """Whether the head takes one hidden state for each row."""
        return self in (Task.ROW, Task.IMAGE)


def last_tokens(real: torch.Tensor) -> torch.Tensor:
    """[rows, length] -> [rows, 1]: each row's last place that is `real`, or else its first."""
    return (torch.arange(real.size(1), device=real.device) * real).argmax(1, keepdim=True)


_TOWER = re.compile("vision|visual|image|audio")
HEADS = {  # by how the name of a class ends
    "ForMaskedLM": Task.TOKEN,
    "ForTokenClassification": Task.TOKEN,
    "ForSequenceClassification": Task.ROW,
    "ForImageClassification": Task.IMAGE,
}


def head_of(names: Iterable[str]) -> str | None:
    """Which of `HEADS` a model with these names of classes has. None for a causal language model."""
    return next((end for name in names for end in HEADS if name.endswith(end)), None)


def task(model: Any) -> Task:
    found = head_of(base.__name__ for base in type(model).__mro__)
    if found is None and (model.get_output_embeddings() is None or model.config.is_encoder_decoder):
        raise PlanError(
            f"{type(model).__name__} is neither a causal language model nor a model with one of these "
            f"heads: {', '.join(HEADS)}. Load it as one of those."
        )
    # transformers' decoders run their head on every token, and pick one. Most call it `score`.
    forward = type(model).forward
    if found and HEADS[found] is Task.ROW and is_from(forward, ("transformers.", "torch.")):
        picks = hf_compat.LAST_TOKEN in inspect.unwrap(forward).__code__.co_varnames
        return Task.LAST if picks or hasattr(model, "score") else Task.ROW
    return HEADS[found] if found else Task.NEXT


def _name(model: nn.Module, module: Any, what: str) -> str:
    """The last of its names: a model that shares a module declares it first, and uses it later."""
    names = [name for name, x in model.named_modules(remove_duplicate=False) if x is module]
    if not names:
        raise PlanError(f"{type(model).__name__} has no single module as its {what}. Pass a ModelSpec.")
    return names[-1]


def _blocks(model: nn.Module, embedding: str) -> str:
    """The stack nearest to the embedding, and so not that of a tower for images or sound."""
    stacks = {name: x for name, x in model.named_modules() if isinstance(x, nn.ModuleList) and len(x)}

    def merit(name: str) -> tuple[bool, int, int]:
        shared = [
            end
            for end, letter in enumerate(name)
            if letter == "." and name[: end + 1] == embedding[: end + 1]
        ]
        return (
            not _TOWER.search(name),
            len(shared),
            sum(weight.numel() for weight in stacks[name].parameters()),
        )

    outer = [name for name in stacks if not inside(name, stacks) and any(stacks[name][0].children())]
    if not outer:
        raise PlanError(f"{type(model).__name__} has no nn.ModuleList of blocks. Pass a ModelSpec.")
    return max(outer, key=merit)


def _head(model: Any, task: Task) -> Any:
    if task is Task.NEXT or model.get_output_embeddings() is not None:
        return model.get_output_embeddings()
    losses = (x for x in model.modules() if isinstance(x, AuxiliaryLoss))
    others = {x for part in (model.base_model, *losses) for x in part.modules()}
    return next((x for x in [*model.modules()][::-1] if isinstance(x, nn.Linear) and x not in others), None)


def spec(model: Any) -> ModelSpec:
    """Without a norm or a tensor plan, which only a run of the model can show."""
    kind = task(model)
    try:
        entry = model.base_model.embeddings if kind is Task.IMAGE else model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        entry = None
    embedding = _name(model, entry, "embedding")
    quirks.refuse_unsupported(model)
    return ModelSpec(
        embedding=embedding, blocks=_blocks(model, embedding), head=_name(model, _head(model, kind), "head")
    )


def is_linear(head: Any) -> bool:
    """Whether a subclass of nn.Linear computes what that does."""
    if not isinstance(head, nn.Linear) or any(head.children()):
        return False
    with on_random_weights(head):
        x = 100 * torch.randn(1, 2, head.in_features, device="cpu")  # large enough to show a cap
        return isinstance(y := head(x), torch.Tensor) and close(y, nn.Linear.forward(head, x))


def image(model: Any, embedding: nn.Module) -> tuple[tuple[int, ...], int]:
    """The shape of an image, and how many tokens the embedding makes of it."""
    size = model.config.image_size
    shape = (model.config.num_channels, *(size if isinstance(size, list | tuple) else (size, size)))
    with on_random_weights(embedding):
        return shape, embedding(torch.zeros(1, *shape, device="cpu")).size(1)


def experts(model: nn.Module, blocks: str) -> list[str]:
    """The modules whose classes declare transformers' form for stacked experts."""
    quirks.declare_experts(model)
    within = model.get_submodule(blocks).named_modules(prefix=blocks)
    return [name for name, module in within if {"has_gate", "is_transposed"} <= vars(module).keys()]


def indexers(model: nn.Module) -> set[str]:
    """The modules that select each query's keys. They return indices, so their weights get no gradient."""
    named = ((name, x) for name, x in model.named_modules() if type(x).__name__.endswith("Indexer"))
    return {name for name, x in named if is_from(x, ("transformers.",))}
