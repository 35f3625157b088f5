"""Runs a layout on real ranks, and compares what the planner predicts with what is measured."""

import dataclasses

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from torch_5d.dry_run.meter import measure

_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 1024,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA = _SIZES | {"intermediate_size": 352, "num_key_value_heads": 2}
CONFIGS = {
    "llama": _LLAMA | {"model_type": "llama"},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": _SIZES | {"model_type": "gpt2", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}
CPU = dataclasses.replace(t5.planner.Hardware.load("h100"), backend="gloo", dtype="float32")
# One collective sums a copied weight over tensor ranks and replicas, so their bytes are compared together.
_KINDS = {
    "dp": "dp+tp",
    "dp_replicate": "dp+tp",
    "tp": "dp+tp",
    "copies": "dp+tp",
    "cp": "cp",
    "ep": "ep",
    "pp": "pp",
}


def predicted(config, hardware, length, rows, **pins):
    """Choices that are not pinned are plain ones."""
    pins = {
        "pp": 1,
        "cp": 1,
        "tp": 1,
        "ep": 1,
        "zero": 1,
        "schedule": "1f1b",
        "micro_batch": 2,
        "recompute": "none",
    } | pins
    world = dist.get_world_size()
    pins["dp"] = world // (pins["pp"] * pins["cp"] * pins["tp"])
    pins["chunks"] = 1 if pins["schedule"] in ("gpipe", "1f1b", "zb-h1", "zb-h2") else 2
    return t5.planner.plan(
        config, gpus=world, gpu=hardware, seq_len=length, global_batch=rows, **pins
    ).layouts[0]


def _even_out(model):
    """The planner assumes evenly loaded experts. A fresh router sees nearly the same state in every token."""
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            torch.nn.init.orthogonal_(weight)
            torch.nn.init.normal_(model.get_input_embeddings().weight)


def stepper(config, layout, length, rows):
    """The parallel model, its optimizer, and a function that trains one step."""
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    _even_out(plain)
    model = t5.parallelize(plain, t5.init_mesh(**layout.mesh), layout.plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    torch.manual_seed(model.data_rank)
    batch = {"input_ids": torch.randint(config["vocab_size"], (rows // layout.dp, length))}

    def step():
        model.forward_backward(batch)
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def _by_kind(sent):
    return {
        kind: sum(n for key, n in sent.items() if _KINDS.get(key) == kind) for kind in set(_KINDS.values())
    }


def errors(config, layout, length, rows):
    """Of the worst rank's memory in the second step, and the largest among the dimensions' bytes."""
    model, optimizer, step = stepper(config, layout, length, rows)
    step()
    with measure(model, optimizer) as measured:
        step()
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, (measured.memory, measured.items, _by_kind(measured.sent_by("dimension"))))
    memory, items, _ = max(found, key=lambda one: one[0])
    sent = {kind: max(one[2][kind] for one in found) for kind in found[0][2]}
    wrong = [
        ours / max(sent[kind], 1) - 1 for kind, ours in _by_kind(layout.traffic).items() if ours or sent[kind]
    ]
    return (
        layout.memory_gib * 2**30 / memory - 1,
        max(wrong, key=abs, default=0.0),
        {"memory": items, "sent": sent},
    )
