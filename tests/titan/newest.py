"""torchtitan 0.4.0 through the plug-in, against itself alone in one process: `make test-titan-newest`.

It needs torch 2.15, so it has an environment of its own. Arguments pick cases by name.
"""

import dataclasses
import faulthandler
import functools
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import datasets
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import FlexInnerAttention, attention
from torchtitan.models.common.moe import TokenChoiceTopKRouter
from torchtitan_recipes.tests.models import deepseek_v3, llama3, qwen3

from tests.titan import support
from torch_5d.titan import extend
from torch_5d.train.launch import on_local_ranks

MODELS = {
    "llama3": llama3.llama3_debugmodel,
    "qwen3": qwen3.qwen3_debugmodel,
    "deepseek_v3": deepseek_v3.deepseek_v3_debugmodel,
}
CASES = {
    "llama3-dualpipe": ("llama3", 2, {"pp": 2, "schedule": "dualpipe"}),
    "llama3-ring-zb-v": ("llama3", 4, {"cp": 2, "pp": 2, "schedule": "zb-v"}),
    "qwen3-ring-tp": ("qwen3", 4, {"cp": 2, "tp": 2}),
    "deepseek-node-limit": ("deepseek_v3", 4, {"cp": 4, "ep": 4, "ranks_per_node": 2}),
    "deepseek-dualpipe": ("deepseek_v3", 4, {"pp": 2, "cp": 2, "ep": 2, "schedule": "dualpipe"}),
}
TOKENS, MICROBATCHES, STEPS = 32, 4, 2


def config_of(model, folder, pp=1, cp=1, tp=1, ep=1):
    """Data ranks would pack other microbatches than one process, so FSDP2 is met over cp."""
    degrees = ParallelismConfig(
        pipeline_parallel_degree=pp,
        tensor_parallel_degree=tp,
        expert_parallel_degree=ep,
        num_pp_microbatches=MICROBATCHES,
    )
    config = MODELS[model](support.LENGTH, parallelism=degrees, attn_backend="flex")
    config.parallelism.context_parallel_degree = cp
    config.model.local_compile_regions = []
    for _, router, _, _ in config.model.traverse(TokenChoiceTopKRouter.Config):
        router.num_expert_groups, router.num_limited_groups = 4, 2
    config.hf_assets_path, config.dump_folder = str(support.assets() / "tokenizer"), str(folder)
    packed = config.dataloader.dataset
    files = {"data_files": str(support.assets() / "data/train.jsonl")}
    source = dataclasses.replace(packed.dataset.source, load_dataset_kwargs=files)
    config.dataloader.dataset = dataclasses.replace(
        packed, dataset=dataclasses.replace(packed.dataset, source=source)
    )
    training = config.training
    training.num_tokens_per_microbatch_per_dp_rank, training.steps = TOKENS, STEPS
    training.num_tokens_per_train_step, training.mixed_precision_param = TOKENS * MICROBATCHES, "float32"
    config.debug.seed = 0
    config.validator = Validator.Config(
        freq=STEPS, steps=1 if pp > 1 else MICROBATCHES, dataloader=config.dataloader
    )
    return config


def _in_fp32_on_cpu():
    """What torchtitan lacks here: flex attention's backward pass, and experts that are not cast to bf16."""

    def dense(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
        mask = create_mask(attention_metadata.mask_mod, 1, 1, len(q_THK), len(k_THK), device="cpu")
        q, k, v = (x.transpose(0, 1)[None] for x in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(q, k, v, mask, **options)[0].transpose(0, 1)

    FlexInnerAttention.forward = dense
    attention._compiled_create_block_mask = create_block_mask
    torch.Tensor.bfloat16 = lambda x: x


def _rank(config, alone):
    faulthandler.dump_traceback_later(120, exit=True)
    if alone:
        _in_fp32_on_cpu()
    trainer, metrics, gradients = config.build(), {}, {}
    parts, clipper = trainer.engine.model_parts, trainer.engine.optim.gradient_clipper

    def log(values, step):
        wanted = ("loss_metrics/global_avg_loss", "grad_norm", "validation_metrics/loss")
        metrics.update({f"{key} {step}": x for key, x in values.items() if key in wanted or "balance" in key})

    def before_clipping(*args, clip=clipper.clip_grad_norm_, **kwargs):
        for name, p in (pair for part in parts for pair in part.named_parameters()) if not metrics else ():
            gradients[name] = (p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad).clone()
        return clip(*args, **kwargs)

    trainer.metrics_processor.logger.log, clipper.clip_grad_norm_ = log, before_clipping
    trainer.train()
    trainer.close()
    state = {name: x.clone() for part in parts for name, x in part.named_buffers() if "expert_bias" in name}
    for x in (*gradients.values(), *state.values()):
        vars(x).clear()  # torchtitan notes meshes on tensors, which `torch.load` refuses.
    result = {"metrics": metrics, "gradients": gradients, "state": state}
    torch.save(result, Path(config.dump_folder, f"rank{dist.get_rank()}.pt"))


def trained(config, ranks, alone=False):
    on_local_ranks(functools.partial(_rank, config, alone), ranks, "cpu")
    return support.joined(Path(config.dump_folder), ranks)


def _folder():
    return Path(tempfile.mkdtemp(dir=support.assets()))


@functools.cache
def reference(model):
    return trained(config_of(model, _folder()), 1, alone=True)


def check(model, ranks, keys):
    """Under DualPipe, also that a run resumed from its first step repeats the second."""
    degrees = {key: keys[key] for key in ("pp", "cp", "tp", "ep") if key in keys}
    config = extend(config_of(model, _folder(), **degrees), **{k: keys[k] for k in keys.keys() - degrees})
    resumes = keys.get("schedule") == "dualpipe"
    if resumes:
        config.checkpointer = CheckpointManager.Config(interval=1)
    got = trained(config, ranks)
    support.assert_same(got, reference(model))
    if resumes:
        config.checkpointer = CheckpointManager.Config(load_step=1, load_only=True)
        rest = {key: value for key, value in got["metrics"].items() if not key.endswith(" 1")}
        support.assert_same_metrics(trained(config, ranks)["metrics"], rest)
    return got["metrics"]


def main(names):
    datasets.config.HF_HUB_OFFLINE, datasets.config.HF_DATASETS_CACHE = True, support.assets() / "cache"
    sys.modules["torchtitan.trainer"].time = mock.Mock(
        perf_counter=time.perf_counter
    )  # It sleeps at its end.
    failed = 0
    for name in names or CASES:
        try:
            print(f"PASSED {name}: {check(*CASES[name])}", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
