"""TRL's trainers that learn from a data set. Each takes the arguments of our `Trainer` too."""

import secrets
import shutil
from pathlib import Path
from typing import Any

import trl

from torch_5d.core.patch import replaced
from torch_5d.trainers.trainer import Trainer
from torch_5d.trainers.trl_methods import TRLMethods


class SFTTrainer(TRLMethods, trl.SFTTrainer, Trainer):
    """Supervised fine-tuning over a mesh."""

    def _trains_on_cross_entropy(self) -> bool:
        return self.args.loss_type == "nll" and Trainer._trains_on_cross_entropy(self)


class DPOTrainer(TRLMethods, trl.DPOTrainer, Trainer):
    """Direct preference optimisation over a mesh. The reference model is laid over it too."""

    def __init__(self, *args: Any, weights: Any = None, **kwargs: Any) -> None:
        # The hash names a cache of the reference's log-probabilities. It cannot see weights that come later.
        hashed = self._upstream.hash_module if weights is None else lambda model: secrets.token_hex()
        with replaced(self._upstream, "hash_module", hashed):
            super().__init__(*args, weights=weights, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        self._parallelize()  # The constructor calls this, once it has no more use for the plain model.
        if getattr(dataset, "cache_files", True):
            return super()._precompute_ref_logps(dataset, *args, **kwargs)
        # Rank 0 writes the cache for all, and that of a data set in memory would be its own.
        folder = Path(self.args.output_dir, "_reference")
        if self.is_world_process_zero():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        self.accelerator.wait_for_everyone()
        with replaced(dataset, "_get_cache_file_path", lambda name: str(folder / f"{name}.arrow")):
            found = super()._precompute_ref_logps(dataset, *args, **kwargs)
        found = found.flatten_indices(keep_in_memory=True)
        self.accelerator.wait_for_everyone()
        if self.is_world_process_zero():
            shutil.rmtree(folder, ignore_errors=True)
        return found


class RewardTrainer(TRLMethods, trl.RewardTrainer, Trainer):
    """Trains a reward model over a mesh."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        def forward(margin: Any = None, **batch: Any) -> Any:
            """TRL passes the margin on, and counts on the model to ignore it."""
            return model(**batch)

        loss, outputs = super().compute_loss(forward, inputs, True, num_items_in_batch)
        if self.plan and self.plan.routing:  # TRL asks a reward model for no balance loss, but the plan may.
            loss = loss + model.metrics["balance_loss"]
        return (loss, outputs) if return_outputs else loss
