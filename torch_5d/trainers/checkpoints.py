"""A trainer's checkpoint: the folder that `from_pretrained` loads, with one of our checkpoints inside."""

from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer

from torch_5d.checkpoint import rng_state
from torch_5d.checkpoint.loading import load
from torch_5d.checkpoint.saving import save
from torch_5d.config.source import fingerprint
from torch_5d.export.folder import check_export
from torch_5d.model import state_of
from torch_5d.models.hf import peft_files
from torch_5d.trainers.trainer_model import STATE
from torch_5d.weights import carried
from torch_5d.weights.errors import CheckpointError


class CheckpointMethods(transformers.Trainer):
    """All ranks write the weights and the optimizer's state together. The rest is the stock trainer's."""

    model: Any
    args: Any
    optimizer: Any
    lr_scheduler: Any

    def _prepare_checkpoints(self, model: Any) -> None:
        carries = carried.of(state_of(model).module)
        if self.processing_class is not None:  # The trainer saves its own, which it may have changed.
            carries.drop_tokenizer()
        if peft_files.is_peft(model) and carries.weight_files:
            name = peft_files.base(model).name_or_path or str(carries.weight_files[0].parent)
            carries.base = {"name": name, "weights": fingerprint(carries.weight_files)}
        check_export(Path(self.args.output_dir, STATE), model)  # Now, and not once it has trained.

    @property
    def _bare_optimizer(self) -> Any:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        self.model.save_pretrained(folder)
        if self.args.should_save:
            if tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                tokenizer.save_pretrained(folder)
            torch.save(self.args, folder / transformers.trainer.TRAINING_ARGS_NAME)
        self.accelerator.wait_for_everyone()  # Any rank may go on to load it.

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.save_only_model and self.args.load_best_model_at_end:
            name = f"{transformers.trainer.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            save(Path(self._get_output_dir(trial), name, STATE), self.model)
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"batch": self.get_total_train_batch_size(self.args), "data_ranks": self.model.data_size}
        save(Path(output_dir, STATE), self.model, self._bare_optimizer, extra)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, transformers.trainer.SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """Our checkpoint has it."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come with the optimizer's state, once there is an optimizer."""
        folder = Path(resume_from_checkpoint)
        if not folder.is_dir():
            raise CheckpointError(f"resume_from_checkpoint={str(folder)!r} is no folder.")
        if not ((folder / STATE).is_dir() and (folder / transformers.trainer.SCHEDULER_NAME).is_file()):
            raise CheckpointError(
                f"resume_from_checkpoint={str(folder)!r} has no optimizer state in {STATE}/: a stock trainer "
                "wrote it, save_only_model was set, or the save was cut short. Name an earlier checkpoint, "
                "or load this one as the model and start a new run."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        saved = load(Path(checkpoint, STATE), self.model, self._bare_optimizer)
        if not self.args.ignore_data_skip:
            self._check_same_samples(checkpoint, saved["batch"], saved["data_ranks"])
        self._random_states = rng_state.states(self.args.device)
        scheduler = Path(checkpoint, transformers.trainer.SCHEDULER_NAME)
        self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))

    def _check_same_samples(self, checkpoint: str, batch: int, data_ranks: int) -> None:
        """The stock trainer finds its place in the data by skipping as many batches as it has taken."""
        ranks_now = self.model.data_size
        if batch != (now := self.get_total_train_batch_size(self.args)):
            times = "" if self.accelerator.split_batches else f" x {ranks_now} data ranks"
            raise CheckpointError(
                f"{checkpoint} was trained on {batch} samples a step, and this run would take {now}, so it "
                "would repeat or skip some. Set per_device_train_batch_size x gradient_accumulation_steps"
                f"{times} to {batch}, or ignore_data_skip=True."
            )
        # accelerate gives each data rank shards of its own, if a stream has enough.
        shards = getattr(self.train_dataset, "n_shards", 1)
        if data_ranks != ranks_now and any(1 < ranks <= shards for ranks in (data_ranks, ranks_now)):
            raise CheckpointError(
                f"{checkpoint} was trained on {data_ranks} data ranks, and this run's {ranks_now} would read "
                f"the {shards} shards of train_dataset in another order, so it would repeat or skip samples. "
                f"Use {data_ranks} data ranks, or ignore_data_skip=True."
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Again, now that the data loader has drawn its order."""
        if checkpoint is not None:
            rng_state.restore(self._random_states, self.args.device)

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        load(Path(self.state.best_model_checkpoint, STATE), self.model)
