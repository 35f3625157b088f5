"""TRL's GRPO over a mesh.

Sampling and rewards need no parallel model, so the ranks of a data rank share its prompts out: to TRL each
is then a process of its own, with a plain copy of the model. They join their samples to train on them.
"""

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import trl
from accelerate.utils import send_to_device
from torch import Tensor

from torch_5d.core.errors import PlanError
from torch_5d.core.patch import replaced
from torch_5d.model import program_of
from torch_5d.trainers.trainer import Trainer
from torch_5d.trainers.trl_methods import TRLMethods

Samples = dict[str, Any]  # TRL's tensors, with a row for each. Prompts are padded left, and the others right.


class GRPOTrainer(TRLMethods, trl.GRPOTrainer, Trainer):  # type: ignore[misc]
    """Group relative policy optimisation over a mesh. Each rank samples from a whole plain copy."""

    _sampling = False
    _evaluated = 0  # batches

    def create_accelerator_and_postprocess(self) -> None:
        """The config has taken every rank for a data rank."""
        super().create_accelerator_and_postprocess()
        args, data_ranks = self.args, self.accelerator.num_processes
        samples = args.per_device_train_batch_size * data_ranks * args.steps_per_generation
        if samples % args.num_generations:
            raise PlanError(
                f"num_generations={args.num_generations} does not divide per_device_train_batch_size x data "
                f"ranks x steps_per_generation = {args.per_device_train_batch_size} x {data_ranks} x "
                f"{args.steps_per_generation} = {samples}. Change one of them."
            )
        if (
            samples != args.generation_batch_size
            and args.steps_per_generation != args.gradient_accumulation_steps
        ):
            warnings.warn(
                f"generation_batch_size is {samples}, and not {args.generation_batch_size}, since only "
                f"{data_ranks} of the {args.world_size} ranks are data ranks. Use steps_per_generation.",
                stacklevel=1,
            )
        args.generation_batch_size = samples

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        rows, data_ranks = self.args.eval_batch_size, self.accelerator.num_processes
        if rows * data_ranks % self.num_generations_eval:
            raise PlanError(
                f"num_generations_eval={self.num_generations_eval} does not divide "
                f"per_device_eval_batch_size x data ranks = {rows} x {data_ranks}. Change one of them."
            )
        return super().get_eval_dataloader(eval_dataset)

    def _parallelize(self) -> None:
        super()._parallelize()
        if self.eval_dataset is not None and self.args.eval_strategy != "no":
            self.get_eval_dataloader(
                next(iter(self.eval_dataset)) if isinstance(self.eval_dataset, dict) else None
            )

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Samples:
        accelerator = self.accelerator
        has_images = "image" in inputs[0] or "images" in inputs[0] or (self._is_vlm and self.tools)
        # Ranks beyond the parts repeat one, and their samples are dropped. Images cannot be joined.
        parts = 1 if has_images else math.gcd(len(inputs), accelerator.groups.size(1))
        rows = len(inputs) // parts
        with (
            accelerator.divided(parts),
            replaced(self._upstream, "gather", accelerator.gather),
            replaced(self._upstream, "gather_object", accelerator.gather_object),
            replaced(self, "_sampling", True),
            self._own_random_state(),
        ):
            start = accelerator.place % parts * rows
            samples = self._of_data_rank(
                super()._generate_and_score_completions(inputs[start : start + rows])
            )
        # TRL now shuffles them, which these ranks must do alike.
        torch.set_rng_state(self._of_data_rank({"state": torch.get_rng_state()}, device="cpu")["state"])
        return samples

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """The ranks of a data rank have the same one, and would draw the same samples."""
        if self.accelerator.groups.size(1) == 1:
            yield
            return
        self._evaluated += not self.model.training
        turn = self._step if self.model.training else -1 - self._evaluated
        seed, device = hash((self.args.seed, turn, self.accelerator.process_index)), self.args.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield

    def _generate(self, prompts: list[Any]) -> Any:
        if self.rollout_func is not None and not self.tools:
            return super()._generate(prompts)
        with self.model.plain_copy() as plain, replaced(self, "model_wrapped", plain):
            return super()._generate(prompts)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kw: Any,
    ) -> Any:
        """While sampling, for the old policy and the reference. A parallel model needs the joined samples."""
        score = super()._get_per_token_logps_and_entropies
        if not self._sampling or self.accelerator.groups.size(1) == 1:
            return score(model, input_ids, attention_mask, logits_to_keep, *args, **kw)
        own: Samples = {"kwargs": kw}
        for kind, x in (("ids", input_ids), ("mask", attention_mask)):
            own |= {f"prompt_{kind}": x[:, :-logits_to_keep], f"completion_{kind}": x[:, -logits_to_keep:]}
        found = self._of_data_rank(own)
        ids, mask = (torch.cat([found[f"prompt_{x}"], found[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        log_probs = score(model, ids, mask, found["completion_ids"].size(1), *args, **found["kwargs"])[0]
        log_probs = log_probs.chunk(self.accelerator.parts)[self.accelerator.place % self.accelerator.parts]
        return F.pad(log_probs, (0, logits_to_keep - log_probs.size(1))), None, None

    def _of_data_rank(self, own: Samples, device: Any = None) -> Samples:
        """The parts of this data rank, joined."""
        axis = program_of(self.model).axes.same_batch
        if axis.size == 1:
            return own
        found: list[Any] = [None] * axis.size
        counts = self.accelerator.place < self.accelerator.parts
        dist.all_gather_object(found, send_to_device(own, "cpu") if counts else None, axis.group)
        return send_to_device(self._joined(found[: self.accelerator.parts]), device or self.args.device)

    def _joined(self, parts: Sequence[Samples]) -> Samples:
        joined = dict(parts[0])
        for key in (key for key, x in joined.items() if isinstance(x, Tensor) and x.ndim and len(parts) > 1):
            tensors = [part[key] for part in parts]
            if tensors[0].ndim > 1:
                width = max(x.size(1) for x in tensors)
                filler = self._tokenizer.pad_token_id if key.endswith("_ids") else int(key == "tool_mask")
                sides = [(width - x.size(1), 0)[:: 1 if key.startswith("prompt") else -1] for x in tensors]
                tensors = [F.pad(x, side, value=filler) for x, side in zip(tensors, sides, strict=True)]
            joined[key] = torch.cat(tensors)
        return joined

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        before = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is before or not self._may_regroup(inputs):
            return inputs
        self._group_by_prompt(self._buffered_inputs)
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _may_regroup(self, batch: Samples) -> bool:
        """Whether a step's gradient is the same however its samples are put into batches."""
        by_batch = self.loss_type == "bnpo" or self.top_entropy_quantile < 1 or self._entropy_bonus_enabled
        is_stock = self._is_stock("compute_loss", "_compute_loss")
        return self.model.plan.repack and is_stock and not by_batch and "pixel_values" not in batch

    def _group_by_prompt(self, batches: list[Samples]) -> None:
        """A prompt is computed once for each batch that has it. Samples stay in their optimizer steps."""
        args, alike = self.args, defaultdict(list)
        start = self._step - self._step % (len(batches) * self.num_iterations)
        for index in range(len(batches)):
            uses = range(start + index, start + len(batches) * self.num_iterations, len(batches))
            alike[tuple(use // args.gradient_accumulation_steps for use in uses)].append(index)
        for indices in (indices for indices in alike.values() if len(indices) > 1):
            joined = self._joined([batches[index] for index in indices])
            order = joined["prompt_ids"].unique(dim=0, return_inverse=True)[1].argsort(stable=True)
            for index, rows in zip(indices, order.chunk(len(indices)), strict=True):
                batches[index] = {key: x[rows] if x.ndim else x for key, x in joined.items()}
