"""`trainer.model`: a parallel model that is also an instance of the plain model's class, as under FSDP2.

So trainers and callbacks find its config and its adapters where they look, and call it as they would the
plain one under DDP: each data rank gets the loss of its own batch, and gradients are averaged.
"""

import copy
import itertools
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d._parallelize import parallelize
from torch_5d.core import hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.export.folder import check_export, export_hf
from torch_5d.model import ParallelModel, forward_backward_scores, inputs_of, program_of, token_scores
from torch_5d.models.hf import peft_files, provenance, tensor_names
from torch_5d.models.hf.structure import Task
from torch_5d.plan import Plan
from torch_5d.runtime.batch import IGNORED
from torch_5d.trainers.plain_copy import PlainCopy

STATE = "torch_5d"  # In a checkpoint's folder, beside the export.


@dataclass(frozen=True)
class FusedHead:
    """What TRL asks of its fused head, for which ours stands in."""

    temperature: float = 1.0
    stats: tuple[str, ...] = ()


class TrainerModel(ParallelModel):
    fused_head = FusedHead()
    router_weight = 0.0  # what the trainer multiplies `aux_loss` by
    keeps_logits = True  # whether a call with labels is to give whole logits too
    scores_ahead: dict[str, Any] | None = None  # the scores of the next call, if they were found ahead
    _plain_copy: PlainCopy | None
    _counts: dict[tuple[bool, bool], int]

    @staticmethod
    def of(plain: Any, mesh: DeviceMesh, plan: Plan, weights: Any, router_weight: float | None) -> Any:
        """`router_weight` is that of the routers' balance loss, in place of the config's."""
        base, own = peft_files.base(plain), dict[str, Any]()
        if tensor_names.is_transformers(base):
            if weights is None and provenance.loaded_from(base) and next(base.parameters()).is_meta:
                raise PlanError(
                    f"{base.name_or_path} was loaded on the meta device, so it has no weights. Name them: "
                    f"weights={base.name_or_path!r}."
                )
            kinds = itertools.product((False, True), repeat=2)
            own["_counts"] = {kind: base.num_parameters(*kind) for kind in kinds}
            own["config"] = base.config
        own["_plain_copy"] = PlainCopy(plain) if "config" in own and base.can_generate() else None
        own |= {key: x for key, x in vars(plain).items() if not hasattr(TrainerModel, key) and key not in own}
        config = own.get("config")
        if router_weight is not None and hasattr(base.config.get_text_config(), "output_router_logits"):
            vars(base)["config"] = copy.deepcopy(config)
            text = base.config.get_text_config()
            text.output_router_logits, text.router_aux_loss_coef = bool(router_weight), router_weight
        with warnings.catch_warnings():
            if router_weight:  # The trainer has said so, in its own terms.
                warnings.filterwarnings("ignore", "The config has output_router_logits")
            model = parallelize(plain, mesh, plan, weights=weights)
        vars(model).update({key: x for key, x in own.items() if key not in vars(model)})
        model.config = config or model.config
        kind = type(plain)
        model.__class__ = type(kind.__name__, (TrainerModel, kind), {"__module__": kind.__module__})
        return model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = dict(zip(program_of(self).adapter.arguments, args, strict=False)) | kwargs
        fused, items = batch.pop("fused_lm_head", False), batch.pop("num_items_in_batch", None)
        batch = _for_the_model(batch)
        if fused:
            return self._fused(batch)
        if (labels := batch.get("labels")) is None:
            return super().forward(**batch)
        program, logits = program_of(self), None
        inputs, balanced = program.inputs, any(x.routing.balance_loss for x in program.state.routers)
        if inputs.task.by_row or (self.keeps_logits and (inputs.classifies or program.axes.pp.size == 1)):
            logits = super().forward(**{key: x for key, x in batch.items() if key != "labels"}).logits
        # Whole logits come without the routers' balance loss.
        if logits is not None and (inputs.classifies or not balanced):
            loss = self._loss_of(logits, labels.to(logits.device), items) + self.metrics["balance_loss"]
        else:
            scores = self._found(batch)
            tokens = scores["tokens"] / self.data_size
            loss = (scores["balance_loss"] * tokens - scores["log_probs"].sum()) / _at_least_one(
                tokens, items
            )
        return program.adapter.output(program.wiring.output, loss, logits)

    def _found(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self.scores_ahead is not None:
            return self.scores_ahead
        head = self.fused_head
        scores = token_scores(self, batch, temperature=head.temperature, grad=True, stats=head.stats)
        return scores | {"tokens": self.metrics["tokens"]}

    def _fused(self, batch: dict[str, Any]) -> Any:
        """TRL has each score at the place that predicts its label, and we at the label's."""
        scores = self._found(batch)
        return SimpleNamespace(
            label_mask=batch["labels"][:, 1:] != IGNORED,
            aux_loss=scores["balance_loss"] / (self.router_weight or 1.0),
            **{name: scores[name][:, 1:] for name in ("log_probs", *self.fused_head.stats)},
        )

    def _loss_of(self, logits: Tensor, labels: Tensor, items: Any) -> Tensor:
        task = inputs_of(self).task
        if task.by_row:
            loss = hf_compat.stock_loss("ForSequenceClassification")
            return loss(labels=labels, pooled_logits=logits.float(), config=self.config)
        labels = F.pad(labels[:, task.shift :], (0, task.shift), value=IGNORED)
        total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return total / _at_least_one((labels != IGNORED).sum(), items)

    def run_ahead(self, batches: list[Any], tokens: Tensor, together: bool) -> list[dict[str, Any]]:
        """Adds the gradients of cross-entropy over `tokens`. Gives each batch's scores, cut off from them.

        No pass forward waits for a loss, so none is run twice. `together`, all are one pipelined call.
        """
        batches, found = [_for_the_model(batch) for batch in batches], []
        for some in [batches] if together else [[batch] for batch in batches]:
            given = some if together else some[0]
            _, scores = forward_backward_scores(self, given, stats=self.fused_head.stats, tokens=tokens)
            # The balance loss has been divided by all the tokens, and each batch reports an even share.
            shared = {"balance_loss": self.metrics["balance_loss"] * len(batches) / len(some)}
            shared["tokens"] = float(tokens) / len(batches)
            for index in range(len(some)):
                found.append({name: x[index] if together else x for name, x in scores.items()} | shared)
        return [one | {"log_probs": one["log_probs"].clone().requires_grad_()} for one in found]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """On a whole plain copy, which every rank makes for this call."""
        with self.plain_copy() as plain:
            return plain.generate(*args, **kwargs)

    def plain_copy(self) -> Any:
        if self._plain_copy is None:
            raise PlanError(f"{type(self).__name__} does not generate text.")
        if any(vars(module).get(hf_compat.ADAPTER_SWITCHES[0]) for module in self.modules()):
            raise PlanError(
                "A parallel model generates with its adapters merged, and they are disabled. For the base "
                "model's answers, load it with from_pretrained."
            )
        return self._plain_copy.of(self)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **ignored: Any) -> None:
        """As transformers does, it replaces whichever model the folder holds. All ranks call it."""
        check_export(Path(save_directory, STATE), self)  # Forcing it must excuse nothing else.
        export_hf(save_directory, self, force=True)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> None:
        raise PlanError("A parallel model does not upload itself. Call trainer.push_to_hub() on all ranks.")

    def merge_and_unload(self, *args: Any, **kwargs: Any) -> None:
        raise PlanError(
            "A parallel model keeps its adapters. Use export_hf(path, trainer.model, merge=True)."
        )

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Of all stages."""
        return getattr(self, "_counts", {}).get((only_trainable, exclude_embeddings), 0)

    use_kernels = False  # Or `train()` would choose the hub's kernels anew, in place of ours.

    # The plan's `recompute` does this work.
    is_activation_checkpointing = is_gradient_checkpointing = False

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        pass

    activation_checkpointing_disable = activation_checkpointing_enable
    gradient_checkpointing_enable = gradient_checkpointing_disable = activation_checkpointing_enable


def counts_items(model: nn.Module) -> bool:
    """Whether the plain model's loss divides by `num_items_in_batch`. Classifiers take it, and do not."""
    return inputs_of(model).task is Task.NEXT or type(model).__name__.endswith("ForMaskedLM")


def _for_the_model(batch: Any) -> dict[str, Any]:
    idle = ("use_cache", "output_router_logits", "return_dict")
    return {key: x for key, x in batch.items() if x is not None and key not in idle}


def _at_least_one(own: Any, items: Any) -> Tensor:
    """A count of 0 comes with a sum of 0."""
    count = torch.as_tensor(own if items is None else items)
    return torch.where(count > 0, count, 1)
