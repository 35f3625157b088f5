"""What runs where torchtitan is imported: see `support`."""

import dataclasses
import faulthandler
import functools
import io
import multiprocessing
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch_5d.titan  # noqa: F401  isort: skip  (first, as it lets torchtitan be imported without triton)

import datasets
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torchtitan.config import ConfigManager, JobConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models import attention, deepseek_v3, llama3, qwen3
from torchtitan.protocols import train_spec
from torchtitan.train import Trainer

from tests.train.test_launch import addresses_under
from torch_5d import cli
from torch_5d.config.overrides import flattened
from torch_5d.titan.weights import plain_name
from torch_5d.train.launch import on_local_ranks

replace = dataclasses.replace


def _add_flavors():
    """Narrow copies of the debug models, and the debug deepseek_v3 with torchtitan's own node limit."""
    small = {"dim": 32, "n_heads": 4, "vocab_size": 64}
    flex = {"attn_type": "flex", "attn_mask_type": "block_causal"}
    flavors = llama3.llama3_args
    flavors["tiny"] = replace(flavors["debugmodel"], **small, n_kv_heads=2, multiple_of=8)
    flavors["tiny_flex"] = replace(flavors["tiny"], **flex)

    flavors = qwen3.qwen3_args
    sizes = small | {"n_kv_heads": 2, "n_layers": 4, "head_dim": 8, "hidden_dim": 48, "moe_inter_dim": 16}
    flavors["tiny"] = replace(flavors["debugmodel"], **sizes)
    experts = replace(flavors["debugmodel_moe"].moe_args, num_experts=8, top_k=2, use_grouped_mm=False)
    flavors["tiny_moe"] = replace(flavors["debugmodel_moe"], **sizes, moe_args=experts)

    flavors = deepseek_v3.deepseekv3_args
    heads = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
    tiny = replace(flavors["debugmodel"], **small, **heads, n_layers=4, inter_dim=48, moe_inter_dim=16)
    limited = replace(tiny.moe_args, num_expert_groups=4, num_limited_groups=2)
    flavors["limited"] = replace(flavors["debugmodel"], moe_args=limited)
    flavors["tiny"], flavors["tiny_limited"] = tiny, replace(tiny, moe_args=limited)
    odd = replace(limited, score_func="sigmoid", route_norm=True, route_scale=2.5, score_before_experts=True)
    flavors["tiny_flex"] = replace(tiny, **flex, q_lora_rank=8, moe_args=odd)


@functools.cache
def prepare(folder):
    _add_flavors()
    datasets.config.HF_HUB_OFFLINE, datasets.config.HF_DATASETS_CACHE = True, folder / "cache"
    datasets.disable_progress_bars()
    # Finding the files takes longer than a run, so ranks inherit the result.
    DATASETS["c4_test"].loader = functools.cache(DATASETS["c4_test"].loader)
    DATASETS["c4_test"].loader(str(folder / "data"))
    sys.modules["torchtitan.train"].time = mock.Mock(perf_counter=time.perf_counter)  # It sleeps at its end.


def _without_the_plug_in():
    """torchtitan's own specs, with CPU kernels for the two operations that lack one."""
    train_spec._extra_train_specs.clear()
    histc = torch.histc
    torch.histc = lambda x, **options: histc(x.float(), **options).long()

    def dense(self, q, k, v, *, block_mask, **options):
        mask = create_mask(block_mask.mask_mod, len(q), 1, q.size(2), k.size(2), device="cpu")
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    attention.FlexAttentionWrapper.forward = dense
    attention._compiled_create_block_mask = functools.partial(create_block_mask, device="cpu")


def _add_balance_loss(trainer, weight):
    """DeepSeek-V3's equations 17 to 20, in the gradients and not in the reported loss."""
    terms, job, plain = [], trainer.job_config.training, trainer.loss_fn

    def note(router, inputs, outputs):
        scores = router.gate(inputs[0]).softmax(-1).unflatten(0, (-1, job.seq_len))
        chosen = F.one_hot(outputs[1], router.num_experts).sum(1).view_as(scores).float()
        terms.append((chosen.mean(1) * router.num_experts / router.top_k * scores.mean(1)).sum())

    def loss(logits, labels):
        extra = weight * job.seq_len * sum(terms)
        terms.clear()
        return plain(logits, labels) + (extra - extra.detach())

    for name, module in trainer.model_parts[0].named_modules():
        if name.endswith(".router"):
            module.register_forward_hook(note)
    trainer.loss_fn = loss


def _whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone()


def _rank(job, alone=False, ignores=False, balance_loss=0.0):
    faulthandler.dump_traceback_later(120, exit=True)
    if alone:
        _without_the_plug_in()
    trainer = Trainer(job)
    if balance_loss:
        _add_balance_loss(trainer, balance_loss)
    if ignores:
        batches = trainer.batch_generator
        trainer.batch_generator = lambda data: (
            (x, y.masked_fill(y % 3 == 0, -100)) for x, y in batches(data)
        )
    metrics, gradients = {}, {}

    def log(values, step):
        wanted = ("loss_metrics/global_avg_loss", "grad_norm", "validation_metrics/loss")
        metrics.update({f"{key} {step}": values[key] for key in wanted if key in values})

    def before_clipping(*args, **kwargs):
        for part in trainer.model_parts if not gradients else ():
            named = [(plain_name(name), p) for name, p in part.named_parameters() if p.grad is not None]
            gradients.update({name: _whole(p.grad) for name, p in named})
        return clip(*args, **kwargs)

    utils = sys.modules["torchtitan.distributed.utils"]
    clip, utils.clip_grad_norm_ = utils.clip_grad_norm_, before_clipping
    trainer.metrics_processor.logger.log = log
    trainer.train()
    trainer.close()
    buffers = [pair for part in trainer.model_parts for pair in part.named_buffers()]
    state = {plain_name(name): x for name, x in buffers if name.endswith("expert_bias")}
    dims = trainer.parallel_dims
    keeps = dist.get_rank() % (dims.world_size // dims.pp) == 0
    result = {"metrics": metrics, "gradients": gradients if keeps else {}, "state": state}
    torch.save(result, Path(job.job.dump_folder, f"rank{dist.get_rank()}.pt"))


def train(path, ranks, options):
    job = ConfigManager().parse_args(["--job.config_file", str(path)])
    on_local_ranks(functools.partial(_rank, job, **options), ranks, "cpu")


def _captured(arguments, folder):
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(n, "w"), write_through=True) for n in (1, 2))
    sys.exit(cli.main(arguments))


def defaults():
    return flattened(JobConfig().to_dict())


def listening(arguments, folder):
    """`command`'s status, and the addresses on which its processes listen at its end."""

    def close(trainer):
        Path(folder, "addresses").write_text(" ".join(addresses_under(psutil.Process().parent())))
        dist.barrier()
        closed(trainer)

    closed = Trainer.close
    with mock.patch.object(Trainer, "close", close):
        return command(arguments, folder)[0], Path(folder, "addresses").read_text().split()


def command(arguments, folder):
    """`torch-5d`'s status, stdout and stderr."""
    process = multiprocessing.get_context("fork").Process(target=_captured, args=(arguments, folder))
    process.start()
    process.join()
    return process.exitcode, Path(folder, "out").read_text(), Path(folder, "err").read_text()
