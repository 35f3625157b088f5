"""What offloading, tiles and small Ws free on a GPU, by dry runs."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

import torch_5d as t5
from tests.dry_run.support import config_of, step_of
from torch_5d.cli import main
from torch_5d.core import compat, host_link, linear, tile_sizes
from torch_5d.dry_run import summary
from torch_5d.dry_run.device import fake_rank
from torch_5d.dry_run.kernels import Kernels
from torch_5d.dry_run.step import dry_run
from torch_5d.runtime.stage import Stage

LENGTH, HIDDEN = 4096, 128
UNIT = LENGTH * HIDDEN * 2  # bytes of a block's input
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32}
LATENT |= {"v_head_dim": 64, "first_k_dense_replace": 9}


def measured(config, mesh=None, rows=1, **plan):
    return dry_run(step_of(config, mesh or {"dp": 1}, rows, LENGTH, **plan), 0).measured


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_offloaded_activations_do_not_grow_with_depth(recompute):
    with mock.patch.object(host_link, "PAGE", UNIT):
        few, many = (
            measured(config_of(num_hidden_layers=n), recompute=recompute, offload_activations=True)
            for n in (7, 10)  # With fewer, the peak comes before the gradients.
        )
    assert many.items["activations"] == pytest.approx(few.items["activations"], rel=0.01)
    link = few.sent_by("collective", to_ranks=False)
    assert link["to_host"] == link["to_device"] <= few.host_items["activations"] < 1.1 * link["to_host"]
    assert (
        link["to_host"] == pytest.approx(6 * UNIT, rel=0.01)
        if recompute == "full"
        else link["to_host"] > 40 * UNIT
    )
    assert few.sent_by("dimension") == {}


def test_offloaded_weights_leave_nothing_of_the_optimizers_on_the_device():
    config, plan = config_of(num_hidden_layers=6), {"rows": 2, "microbatches": 2}
    usual, offloaded = measured(config, **plan), measured(config, **plan, offload_weights=True)
    assert offloaded.items["optimizer"] == 0 and offloaded.items["weights"] < 4096
    assert offloaded.host_items["optimizer"] == usual.items["optimizer"]
    assert offloaded.host_items["weights"] == offloaded.host_items["gradients"]
    assert offloaded.items["gradients"] < usual.items["gradients"] / 2
    weights = offloaded.host_items["weights"]
    link = offloaded.sent_by("collective", to_ranks=False)
    assert link == pytest.approx({"to_host": 2 * weights, "to_device": 5 * weights}, rel=0.05)


@pytest.mark.parametrize("mesh", [{"dp": 1}, {"pp": 2, "dp_replicate": 2, "dp": 2, "tp": 2}])
def test_with_weights_on_a_real_host_no_operator_or_collective_mixes_up_the_devices(mesh):
    """On CPU ranks both are one device. Here the host's tensors are real, and the GPU's are on meta."""
    step = step_of(config_of(tie_word_embeddings=True), mesh, microbatches=2, offload_weights=True)
    empty, inner, really_empty = step.build(), Kernels.__call__, host_link.empty

    def checked(kernels, op, args, kwargs):
        tensors = [x for x in compat.tree_leaves(args) if isinstance(x, torch.Tensor)]
        if op.namespace == "c10d":
            assert all(x.is_meta for x in tensors), op
        elif any(x.is_cpu and x.ndim and x.is_floating_point() for x in tensors):
            assert op is torch.ops.aten.copy_.default or not any(x.is_meta for x in tensors), op
        return inner(kernels, op, args, kwargs)

    with fake_rank(0, step.world_size) as meter, mock.patch.object(host_link, "empty", really_empty):
        mesh = t5.init_mesh(**mesh, device="meta")
        with meter, mock.patch.object(Kernels, "__call__", checked):
            model = t5.parallelize(empty, mesh, step.plan)
            matrices = [x for x in model.parameters() if x.ndim == 2]
            optimizers = torch.optim.AdamW(model.parameters(), fused=True), t5.Muon(matrices)
            model.forward_backward({"input_ids": torch.arange(32).view(2, 16)})
            assert all(x.to_local().is_cpu and x.grad.to_local().is_cpu for x in model.parameters())
            model.clip_grad_norm_(1.0)
            for optimizer in optimizers:
                optimizer.step()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_in_tiles_a_blocks_temporaries_do_not_grow_with_its_width(family):
    sizes = tile_sizes.TileSizes(early=UNIT, late=2**40, tile=UNIT, tokens=1)
    configs = [config_of(family, intermediate_size=n * HIDDEN) for n in (2, 4)]
    whole = measured(configs[1], recompute="full").items["activations"]
    with mock.patch.object(tile_sizes, "GPU", sizes):
        narrow, wide = (measured(config, recompute="full").items["activations"] for config in configs)
    assert wide < narrow + UNIT and wide < 0.75 * whole


def test_the_sizes_at_which_tiles_start():
    gate = 14336 * 2  # bytes a token, in Llama 3 8B
    assert [tile_sizes.is_tiled(tokens * gate, False) for tokens in (18724, 18725)] == [False, True]
    assert not tile_sizes.is_tiled(32768 * gate, False, free=False)
    assert tile_sizes.token_tiles(524288, gate, False) == 56
    assert [tile_sizes.head_groups(2**32, 32, 8, traders, False) for traders in (1, 2, 8)] == [16, 4, 1]


def waiting_for_a_w(config, **plan):
    """The most that one block has queued as a W starts, in inputs of a block."""
    found, inner = [], Stage.weights

    def weights(stage, microbatch):
        work = [x.args for _, queue in stage.deferred[microbatch] for x in queue]
        storages = {compat.storage_id(x): x for x in compat.tree_leaves(work) if isinstance(x, torch.Tensor)}
        found.append(sum(x.untyped_storage().nbytes() for x in storages.values()))
        inner(stage, microbatch)

    with mock.patch.object(Stage, "weights", weights):
        dry_run(
            step_of(config, {"pp": 2, "dp": 1}, 2, LENGTH, microbatches=2, stage_layers=[1, 1], **plan), 1
        )
    return max(found) / UNIT


def test_what_waits_for_a_w():
    attention = 1 + 3 + 1 + 1  # one input for q, k and v, their gradients, and both of o_proj
    assert waiting_for_a_w(config_of()) == attention + 1 + 3 * 2 + 1
    assert waiting_for_a_w(config_of(), fp8=True) == pytest.approx((attention + 8) / 2, rel=0.01)
    # Each token once on the way in and out, and for each of its 4 experts three times their width.
    experts = config_of("mixtral", num_experts_per_tok=4, intermediate_size=HIDDEN)
    assert waiting_for_a_w(experts) == pytest.approx(attention + 2 + 4 * 3, rel=0.01)
    # Of MLA, only what o_proj needs.
    assert waiting_for_a_w(config_of("deepseek_v3", **LATENT)) == 2 + 1 + 8


def test_selective_checkpointing_does_not_keep_mlas_up_projections():
    step = step_of(config_of("deepseek_v3", **LATENT), {"dp": 1}, 1, LENGTH, recompute="selective")
    with mock.patch.object(linear.F, "linear", wraps=linear.F.linear) as products:
        dry_run(replace(step, length=64), 0)
    widths = [call.args[1].size(0) for call in products.call_args_list if call.args[0].is_meta]
    assert [widths.count(n) for n in (4 * 96, 4 * 128, 32)] == [4, 4, 2]  # q_b_proj, kv_b_proj and q_a_proj


ALONE = ["--world-size=1", "--parallelism.context_parallel_degree=1", "--training.seq_len=524288"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [[], pytest.param([*ALONE, "--torch_5d.offload_weights=true"], marks=pytest.mark.long)]
)
def test_llama_3_8b_fits_at_four_million_tokens_on_a_node_and_half_a_million_on_a_gpu(capfd, words):
    assert main(["dry-run", "llama3-8b-4m", *words, "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["fits"] and not found["memory_warnings"]
    # With the weights on the host, so are the scalars of their gradients' norm, in 512 bytes each.
    scalars = 294 if found["plan"]["offload_weights"] else 0
    assert found["host_items_gib"]["activations"] == 31 * 4 + scalars * 512 / 2**30
    assert found["node_host_gib"] == found["host_gib"] * found["world_size"]
    assert "which fits the host's 2,048 GiB" in summary.as_text(found)
    assert "does not fit the host's 64 GiB" in summary.as_text(found | {"usable_host_gib": 64})


def test_a_later_stage_takes_many_microbatches():
    step = step_of(config_of(), {"pp": 2, "dp": 1}, 33, 4, microbatches=33, schedule="1f1b")
    assert dry_run(step, 1).measured.sent_by("dimension")["pp"] == 33 * 4 * HIDDEN * 2
