"""Refuses a model whose own loss is not the cross-entropy that the fused head computes in its place."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core import compat, graphs, hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import is_from, patched
from torch_5d.models.adapter import Inputs
from torch_5d.models.hf import families, structure
from torch_5d.models.hf.adapter import TransformersAdapter
from torch_5d.models.hf.structure import Task
from torch_5d.models.trace.forward_trace import LENGTH, ROWS, Setting
from torch_5d.models.trace.stubs import Arguments, Stub, forgetting, seeded
from torch_5d.models.trace.wiring import Wiring
from torch_5d.tensor.embedding import Lookups

IGNORED = -100
WAY_OUT = "Remove it from the model or its config, and pass forward_backward a loss_fn or build on .logits."
_TERMS = re.compile("z_loss|smoothing")  # the keys of a config that add to a stock model's loss
_TOLERANCE = 1e-5


def is_stock(model: Any) -> bool:
    """Whether transformers' own code computes its loss, as its class has it."""
    if not families.is_transformers(model) or {"forward", hf_compat.LOSS_FUNCTION} & vars(model).keys():
        return False
    chooser = getattr(type(model).loss_function, "fget", type(model).loss_function)
    named = getattr(model, "loss_type", None) or ""
    fitting = named in type(model).__name__ or named == "ForCausalLM" or not named.startswith("For")
    functions = type(model).forward, chooser, hf_compat.stock_loss(named)
    return fitting and all(is_from(x, ("transformers.", "torch.")) for x in functions)


def label_argument(model: nn.Module, arguments: list[str]) -> str | None:
    """What the model's forward calls its labels, if it takes any."""
    if families.is_transformers(model):
        return "labels"
    return next((name for name in ("labels", "targets") if name in arguments), None)


def loss_in(output: Any) -> Tensor | None:
    found = [output.get("loss")] if isinstance(output, Mapping) else [getattr(output, "loss", None)]
    found += compat.flatten(output)[0] if isinstance(output, tuple | list | Tensor) else []
    return next((x for x in found if isinstance(x, Tensor) and x.is_floating_point() and x.ndim < 2), None)


def check(setting: Setting, wiring: Wiring) -> None:
    core = setting.parts.core
    settings = vars(core.config.get_text_config()) if (stock := is_stock(core)) else {}
    if stock and not any(value for key, value in settings.items() if _TERMS.search(key)):
        return
    if (argument := label_argument(core, setting.adapter.arguments)) is None:
        return
    with torch.inference_mode(False), torch.enable_grad(), seeded(setting.device):
        try:
            fault = _LabelledRun(setting, wiring, argument).fault()
        except Exception as error:  # Its loss needs more than the logits, or other labels.
            fault = f"it fails with nothing but the logits ({type(error).__name__}: {error})"
    if fault:
        raise PlanError(
            f"The loss of {type(core).__name__} is not the mean cross-entropy of its logits: {fault}. The "
            f"parallel model would leave that out. {WAY_OUT}"
        )


class _WatchedStub(Stub):
    def __getattr__(self, name: str) -> Any:
        vars(self)["_reads"].append(name)
        return super().__getattr__(name)


class _LabelledRun:
    """The model's forward with labels, around stubs. Its logits and all its weights take gradients."""

    def __init__(self, setting: Setting, wiring: Wiring, argument: str) -> None:
        self.setting, self.wiring, self.argument, parts = setting, wiring, argument, setting.parts
        self.ids, self.others = setting.inputs(LENGTH).ids, dict[str, Tensor]()
        if parts.task is Task.IMAGE:
            shape, patches = structure.image(parts.core, parts.embedding)
            self.ids = self.ids.new_zeros(ROWS, patches)
            self.others["pixel_values"] = torch.randn(ROWS, *shape, device="cpu").to(setting.device)
        labelled = self.ids.shape[:1] if parts.task.by_row else self.ids.shape
        self.labels = (torch.arange(labelled.numel(), device=setting.device) % parts.outputs).view(labelled)
        if families.is_transformers(parts.core) and not parts.task.by_row:
            self.labels[0, 2] = IGNORED
        self.hidden = torch.zeros((), device=setting.device, requires_grad=True)
        self.logits: Tensor | None = None
        self.reads: list[str] = []  # of the blocks' attributes, since the last block was called

    def _block(self, index: int, arguments: Arguments) -> Any:
        self.reads.clear()
        leaves, form = compat.flatten(self.wiring.blocks[index].answer(arguments, self.ids))
        floats = [isinstance(x, Tensor) and x.is_floating_point() for x in leaves]
        return compat.unflatten(
            [x + self.hidden if f else x for x, f in zip(leaves, floats, strict=True)], form
        )

    def _head(self, x: Tensor) -> Tensor:
        # Far from zero, where a term on their size stands out.
        values = 10 + torch.randn(*x.shape[:-1], self.setting.parts.outputs, device="cpu")
        self.logits = values.to(x.device).requires_grad_()
        return self.logits.clone()

    def _run(self) -> Any:
        parts, adapter = self.setting.parts, self.setting.adapter
        changes = self.setting.state(parts.model, None, training=True) + self.setting.without_late_hooks()
        for _, _, x in changes:
            if isinstance(x, nn.Parameter):
                x.requires_grad_()
        blocks = compat.children(parts.container)
        for index, (key, block) in enumerate(blocks.items()):
            changes.append((blocks, key, stub := _WatchedStub(block, index, self._block)))
            vars(stub)["_reads"] = self.reads
        changes.append((vars(parts.head), "forward", self._head))
        labels = {self.argument: self.labels.clone()}
        with (
            forgetting(parts.model),
            patched(changes),
            Lookups(lambda ids, table, _: table[ids % len(table)]),
        ):
            if isinstance(adapter, TransformersAdapter):
                return adapter.run(Inputs(self.ids, None, None, self.others | labels))
            return parts.core(self.ids, **labels)

    def fault(self) -> str | None:
        loss = loss_in(self._run())
        if loss is None:
            return None
        if self.logits is None:
            return "it does not call its head, so it cannot be compared"
        if self.reads or graphs.leaves(loss, self.logits):
            return "it also depends on weights, hidden states or what its blocks keep"
        (grad,) = torch.autograd.grad(loss.sum(), self.logits)
        # A module that is not from transformers may want labels that are shifted already.
        task, from_transformers = self.setting.parts.task, families.is_transformers(self.setting.parts.core)
        rights = [
            self._cross_entropy(self.logits, n) for n in ([task.shift] if from_transformers else [1, 0])
        ]
        for right in rights:
            (expected,) = torch.autograd.grad(right, self.logits)
            pairs = (loss, right), (grad, expected)
            if all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs):
                return None
        return f"it is {loss.mean().item():.6g} where that is {rights[0].item():.6g}, or has another gradient"

    def _cross_entropy(self, logits: Tensor, shift: int) -> Tensor:
        scale, cap, labels = self.wiring.logit_scale, self.wiring.logit_cap, self.labels
        logits = cap * torch.tanh(logits * scale / cap) if cap else logits * scale
        if shift:
            logits, labels = logits[:, :-shift], labels[:, shift:]
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())
