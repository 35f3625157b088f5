"""Shallow models with real heads, the batches that users have, and a step against the plain model."""

import copy
import itertools

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from benchmarks.gpu.compare import ALLOWED, worst_error

BF16 = {"param_dtype": torch.bfloat16}
_VOCABULARY = {False: 32003, True: 67}  # by `small`
_TIE = 4e-6  # between router logits, which are about 0.5
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
_MODELS = {
    "llama": {"head_dim": 128},
    "qwen3": {"head_dim": 64, "tie_word_embeddings": True},
    "mistral": {"head_dim": 128, "sliding_window": 24},
    "gemma2": {"head_dim": 256, "sliding_window": 24, "attn_logit_softcapping": 2.0},
    "phi3": {},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "deepseek_v3": _LATENT | {"v_head_dim": 128, "num_key_value_heads": 4, "first_k_dense_replace": 99},
    "mixtral": {"head_dim": 64, "num_local_experts": 8, "num_experts_per_tok": 2},
}


def build(family, options, layers=2, **changes):
    width = 64 if options.small else 512
    sizes = {"hidden_size": width, "num_attention_heads": 4, "num_hidden_layers": layers}
    sizes |= {"vocab_size": _VOCABULARY[options.small], "max_position_embeddings": 4096}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    sizes |= {} if family == "gpt2" else {"num_key_value_heads": 2, "intermediate_size": 3 * width}
    config = AutoConfig.for_model(family, **sizes | _MODELS[family] | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    return model.to(options.device)


def document_positions(rows, length, mean, generator):
    """Each token's place in its document. Lengths are exponential, so some documents are tiny."""
    starts, places = torch.rand(rows, length, generator=generator) < 1 / mean, torch.arange(length)
    return places - (places * starts).cummax(1).values


def batch(kind, options, seed=0, rows=4):
    """Of "plain" rows, "packed" ones, or ones that are "padded": on the right, the left, both or nowhere.

    "uneven" rows are packed, but the first half are whole documents. "answers" share a prompt in pairs.
    """
    length, generator = 32 if options.small else 1024, torch.Generator().manual_seed(seed)
    ids = torch.randint(_VOCABULARY[options.small], (rows, length), generator=generator)
    if kind == "answers":
        ids[1::2, : length // 2 + 1] = ids[::2, : length // 2 + 1]
    if kind in ("packed", "uneven"):
        positions = document_positions(rows, length, length / 5, generator)
        if kind == "uneven":
            positions[: rows // 2] = torch.arange(length)
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    if kind == "padded":
        mask = torch.ones_like(ids)
        mask[0, length // 3 :] = mask[1, : length // 2 + 1] = mask[2, :3] = mask[2, -5:] = 0
        unseen = (mask == 0) | (mask.cumsum(1) == 1)
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(unseen, -100)}
    return {"input_ids": ids, "labels": ids}


def _has_a_tie(plain, whole, device):
    """Whether rounding in fp32 could send one of the batch's tokens to another expert."""
    gaps = []

    def note(router, inputs):
        scores = F.linear(inputs[0], router.weight).topk(router.top_k + 1).values
        gaps.append(float((scores[..., -2] - scores[..., -1]).min()))

    routers = [x for name, x in plain.named_modules() if name.endswith(".gate") and x.top_k < len(x.weight)]
    if routers:
        hooks = [router.register_forward_pre_hook(note) for router in routers]
        with torch.no_grad():
            plain.model(**{key: x.to(device) for key, x in whole.items() if key != "labels"}, use_cache=False)
        for hook in hooks:
            hook.remove()
    return any(gap < _TIE for gap in gaps)


def step(options, family="llama", kind="packed", mesh=None, rows=4, changes=None, **plan):
    """The loss and raw gradients, of two batches: the second finds used memory, and what was compiled."""
    plain, plan = build(family, options, **changes or {}), t5.Plan(**plan)
    model = t5.parallelize(copy.deepcopy(plain), t5.init_mesh(**mesh or {}, device=options.device), plan)
    pairs, batches = {}, (batch(kind, options, seed, rows) for seed in itertools.count())
    batches = (whole for whole in batches if not _has_a_tie(plain, whole, options.device))
    for index, whole in enumerate(itertools.islice(batches, 2)):
        own = {key: x.tensor_split(model.data_size)[model.data_rank] for key, x in whole.items()}
        loss, grads = model.forward_backward(own), t5.full_state_dict(model, grads=True)
        inputs = {key: x.to(options.device) for key, x in whole.items()}
        labels = inputs.pop("labels")[:, 1:].flatten()
        expected = F.cross_entropy(plain(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1), labels)
        expected.backward()
        pairs[f"The loss of batch {index}"] = loss, expected
        pairs |= {f"{name} in batch {index}": (grads[name], x.grad) for name, x in plain.named_parameters()}
        model.zero_grad()
        plain.zero_grad()
    return worst_error(pairs, ALLOWED["fp8" if plan.fp8 else plan.param_dtype or torch.float32])


# With every expert chosen, rounding cannot change a token's route.
ALL_EXPERTS = {"family": "mixtral", "changes": {"num_local_experts": 4, "num_experts_per_tok": 4}} | BF16
