"""transformers' `Trainer` over a mesh. It also takes the stock one's place as the base of TRL's trainers."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import init_mesh
from torch_5d.core.patch import is_from, replaced
from torch_5d.model import ParallelModel, inputs_of, program_of
from torch_5d.models.auxiliary import AuxiliaryLoss
from torch_5d.plan import Plan
from torch_5d.trainers import arguments
from torch_5d.trainers.accelerator import MeshAccelerator
from torch_5d.trainers.checkpoints import CheckpointMethods
from torch_5d.trainers.trainer_model import TrainerModel, counts_items

_STOCK = ("transformers.", "trl.", "torch_5d.")
_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon", "SparseAdam")  # of torch and transformers


class Trainer(CheckpointMethods, transformers.Trainer):
    """Takes the stock arguments, with the plain model, which it consumes. Batch sizes are a data rank's.

    `mesh`, `plan` and `weights` are those of `parallelize`. With no mesh, all ranks are data ranks.
    """

    _deferred = False  # whether a subclass's constructor still needs the plain model after ours

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        mesh: DeviceMesh | None = None,
        plan: Plan | None = None,
        weights: Any = None,
        **named: Any,
    ) -> None:
        if not self._deferred:
            self.mesh, self.plan, self._weights = mesh, plan, weights
        if isinstance(model, ParallelModel):
            raise PlanError("The model is already parallel. Pass the plain model, with mesh= and plan=.")
        args = args or transformers.TrainingArguments()
        if self.mesh is None:
            self.mesh = init_mesh(device=args.device.type)
        arguments.check(args, self.mesh)
        arguments.join_ranks(args, self.mesh)
        self.plan = arguments.planned(args, self.plan)
        self._window: list[Any] = []  # this step's batches, until they have run
        self._ahead: list[dict[str, Any]] = []
        super().__init__(model, args, *others, **named)
        if not self._deferred:
            self._parallelize()

    def create_accelerator_and_postprocess(self) -> None:
        assert self.mesh is not None
        with replaced(transformers.trainer, "Accelerator", functools.partial(MeshAccelerator, self.mesh)):
            super().create_accelerator_and_postprocess()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only this rank's shards go there."""

    def _parallelize(self) -> None:
        self._set_signature_columns_if_needed()  # They are the arguments of the plain model's forward.
        names = {id(x): name for name, x in self.model.named_parameters()}
        self.model = self.model_wrapped = self.callback_handler.model = self._parallel(self.model)
        if self.optimizer is not None:
            _hand_over(self.optimizer, names, self.model)
        if self.model_accepts_loss_kwargs and not (counts_items(self.model) or self._own_loss()):
            # Or the loss, a mean already, would be multiplied by the number of data ranks.
            self.model_accepts_loss_kwargs = False
            self.loss_is_scaled_for_ga = self.loss_is_scaled_for_ga is not False

    def _parallel(self, plain: nn.Module, router_weight: float | None = None) -> Any:
        assert self.mesh is not None and self.plan is not None
        model = TrainerModel.of(plain, self.mesh, self.plan, self._weights, router_weight)
        if not inputs_of(model).classifies:
            metrics = not self.args.prediction_loss_only and self.compute_metrics
            arguments.check_whole_logits(self.mesh, self._own_loss() | {"compute_metrics": metrics})
        self._prepare_checkpoints(model)
        return model

    def call_model_init(self, trial: Any = None) -> nn.Module:
        plain = super().call_model_init(trial)
        return self._parallel(plain) if isinstance(self.model, ParallelModel) else plain

    def _own_loss(self) -> dict[str, Any]:
        """The arguments that replace cross-entropy."""
        found = {"compute_loss_func": self.compute_loss_func, "label_smoothing_factor": self.label_smoother}
        return {name: x for name, x in found.items() if x is not None}

    def _is_stock(self, *methods: str) -> bool:
        """Whether the user has left these as they are."""
        return not any(
            name in vars(self) or not is_from(getattr(type(self), name), _STOCK) for name in methods
        )

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        # Its groups would follow the layout, and a scheduler's state could then be loaded on no other.
        with replaced(transformers.trainer, "has_mixed_dtensor", lambda parameters: False):
            optimizer = super().create_optimizer(model)
        kind = type(optimizer)
        if kind.__name__ in _NOT_ELEMENTWISE and kind.__module__.startswith(("torch.", "transformers.")):
            raise PlanError(
                f"The optimizer {kind.__name__} is not supported, since it cannot update a shard. Use an "
                "element-wise one such as AdamW, or torch_5d.Muon."
            )
        return optimizer

    def get_total_train_batch_size(self, args: Any) -> int:
        data_ranks = 1 if self.accelerator.split_batches else len(self.accelerator.groups)
        return self._train_batch_size * args.gradient_accumulation_steps * data_ranks

    def floating_point_ops(self, inputs: Any) -> Any:
        """This rank's share, since all are added up."""
        return super().floating_point_ops(inputs) / self.accelerator.groups.size(1)

    def _trains_on_cross_entropy(self) -> bool:
        stock = self._is_stock("compute_loss", "training_step", "_prepare_inputs")
        return stock and not self._own_loss() and counts_items(self.model)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        known = items is not None and (self.args.average_tokens_across_devices or self.model.data_size == 1)
        self._window, self._ahead = batches if known and self._trains_on_cross_entropy() else [], []
        if batches and not self._window:
            self._refuse_auxiliary_losses()
        return batches, items

    def _refuse_auxiliary_losses(self) -> None:
        for name, module in self.model.named_modules():
            if isinstance(module, AuxiliaryLoss):
                raise PlanError(
                    f"The model's {name} adds a loss of its own, which only the stock cross-entropy of "
                    "Trainer and SFTTrainer trains, with average_tokens_across_devices. Leave it out."
                )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Where the loss's gradient is known beforehand, a step's first batch runs all its batches."""
        if self._window:
            window, self._window = self._window, []
            model.train()
            if callable(getattr(self.optimizer, "train", None)):
                self.optimizer.train()
            self._ahead = model.run_ahead(window, num_items_in_batch, self._runs_together(len(window)))
        with (
            replaced(model, "scores_ahead", self._ahead.pop(0) if self._ahead else None),
            replaced(model, "keeps_logits", not self._is_stock("compute_loss")),
        ):
            return super().training_step(model, inputs, num_items_in_batch)

    def _runs_together(self, batches: int) -> bool:
        """Whether the batches are better microbatches than the parts that the plan would cut each into."""
        assert self.plan is not None
        parts = min(self.model.plan.microbatches, self._train_batch_size)
        is_free = self.plan.microbatches is None and program_of(self.model).stages.own is None
        return is_free and batches > 1 and batches >= parts

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any
    ) -> Any:
        assert self.mesh is not None
        if not (prediction_loss_only or inputs_of(model).classifies):
            arguments.check_whole_logits(self.mesh, {"predict": True})
        with replaced(model, "keeps_logits", not (prediction_loss_only and self._is_stock("compute_loss"))):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kw)

    def _clip_grad_norm(self, model: Any) -> Tensor:
        return model.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Tensor | None = None) -> Tensor:
        return model.clip_grad_norm_(float("inf")) if grad_norm is None else grad_norm


def _hand_over(optimizer: torch.optim.Optimizer, names: dict[int, str], model: nn.Module) -> None:
    """An optimizer that was made for the plain model gets this rank's shards, in the same groups."""
    held = [x for group in optimizer.param_groups for x in group["params"]]
    if optimizer.state or any(id(x) not in names for x in held):
        raise PlanError(
            "optimizers has one with state, or with a parameter that is not the model's. Pass a fresh one "
            "over the model's parameters, or its class in optimizer_cls_and_kwargs."
        )
    shards = dict(model.named_parameters(remove_duplicate=False))
    for group in optimizer.param_groups:
        kept = [name for x in group["params"] if (name := names[id(x)]) in shards]
        group["params"] = [shards[name] for name in kept]
        if "param_names" in group:
            group["param_names"] = kept
