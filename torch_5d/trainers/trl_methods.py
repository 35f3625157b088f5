"""What TRL's trainers share. They read no logits, only a fused head's scores, so ours takes its place."""

import contextlib
import copy
import sys
import warnings
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from trl import SyncRefModelCallback

from torch_5d.core.errors import PlanError
from torch_5d.core.patch import replaced
from torch_5d.model import ParallelModel
from torch_5d.models.hf import peft_files
from torch_5d.plan import Plan
from torch_5d.trainers.trainer_model import FusedHead, TrainerModel


class TRLMethods:
    """Comes before TRL's trainer among the bases, and our `Trainer` after it."""

    model: Any
    args: Any
    _deferred = True

    def __init__(
        self: Any,
        *args: Any,
        mesh: DeviceMesh | None = None,
        plan: Plan | None = None,
        weights: Any = None,
        **kwargs: Any,
    ) -> None:
        self.mesh, self.plan, self._weights = mesh, plan, weights
        self._heads = dict[nn.Module, FusedHead]()
        self._reference_weights, load = None, self._upstream.create_model_from_path

        def load_or_copy(*args: Any, **kwargs: Any) -> nn.Module:
            """A reference has the model's own `weights`, whichever name its config holds."""
            if weights is None or not hasattr(self, "model"):
                return load(*args, **{"device_map": None} | kwargs)  # TRL's would fill every GPU in sight.
            self._reference_weights = weights
            return copy.deepcopy(self.model).eval()

        with (
            replaced(self._upstream, "create_model_from_path", load_or_copy),
            replaced(self._upstream, "add_fused_lm_head", self._note_head),
            # The plan has `offload_activations`.
            replaced(self._upstream, "get_act_offloading_ctx_manager", lambda **_: contextlib.nullcontext()),
        ):
            super().__init__(*args, **kwargs)
        self._parallelize()

    @property
    def _upstream(self) -> Any:
        """The module of TRL's trainer."""
        return sys.modules[next(x.__module__ for x in type(self).__mro__ if x.__module__.startswith("trl."))]

    def _note_head(
        self: Any, model: nn.Module, temperature: float = 1.0, outputs: tuple[str, ...] = (), **refused: Any
    ) -> None:
        self._heads[model] = FusedHead(temperature, tuple(name for name in outputs if name != "log_probs"))
        self.accelerator.awaited.append(model)

    def _parallelize(self: Any) -> None:
        if isinstance(self.model, ParallelModel):
            return
        plain = getattr(self, "ref_model", None)
        if plain is not None and next(plain.parameters()).is_meta and self._reference_weights is None:
            raise PlanError(
                "ref_model is on the meta device, so it has no weights. Load it with from_pretrained, or "
                "leave it out for a reference with the model's weights."
            )
        super()._parallelize()  # type: ignore[misc]
        if plain is not None:
            syncing = [x for x in self.callback_handler.callbacks if isinstance(x, SyncRefModelCallback)]
            plan = self.model.plan if syncing else self.plan  # They are mixed shard by shard.
            self.ref_model = TrainerModel.of(
                plain.requires_grad_(False), self.mesh, plan, self._reference_weights, 0.0
            )
            self.ref_model.fused_head = self._heads[plain]
            for callback in syncing:
                callback.ref_model = self.ref_model
        self._heads.clear()
        self.accelerator.awaited.clear()

    def _parallel(self: Any, plain: nn.Module, router_weight: float | None = None) -> Any:
        if (head := self._heads.get(peft_files.base(plain))) is None:
            return super()._parallel(plain)  # type: ignore[misc]
        planned = bool(self.plan.routing and self.plan.routing.balance_loss)
        if self.aux_loss_enabled and not planned:
            warnings.warn(
                f"router_aux_loss_coef={self.router_aux_loss_coef} weighs a balance loss over each rank's "
                "batch, which would depend on the layout. The model gets the per-sequence one at the same "
                "strength. Set it to 0 for none.",
                stacklevel=1,
            )
        weight = self.router_aux_loss_coef if self.aux_loss_enabled else 0.0
        model = super()._parallel(plain, weight)  # type: ignore[misc]
        if planned and not weight:
            self.aux_loss_enabled, self.router_aux_loss_coef = True, 1.0
        model.fused_head, model.router_weight = head, self.router_aux_loss_coef
        return model

    def _trains_on_cross_entropy(self) -> bool:
        return False
