from unittest import mock

import torch

from tests import tiny
from tests.invariant import InvariantTest, Layout
from torch_5d.core.comm import collectives
from torch_5d.tensor import async_tp


class TestOverlap(InvariantTest):
    def test_matmuls_run_while_a_block_s_tokens_travel(self):
        model, events = Layout(tp=2).apply(tiny.tiny("llama", num_hidden_layers=1)), []
        exchange, mm = collectives.exchange, torch.mm

        def exchanging(*args):
            pending = exchange(*args)
            wait, flying = pending.wait, [0]
            events.append(flying)
            pending.wait = lambda: (flying.append(None), wait())
            return pending

        def multiplying(*args, **options):
            for flying in events:
                flying[0] += len(flying) == 1
            return mm(*args, **options)

        with (
            mock.patch.object(collectives, "exchange", exchanging),
            mock.patch.object(torch, "mm", multiplying),
        ):
            model.forward_backward(tiny.batch())
        if model.mesh.device_type == "cpu":  # NCCL makes these collectives itself.
            # Into and out of attention and the MLP, and back, where the weights' gradients are made too.
            self.assertEqual([n for n, *_ in events if n], [3, 1, 2, 1, 1, 3, 1, 4])

    def test_a_hook_that_changes_a_projection_s_input_is_honoured(self):
        model = tiny.tiny("qwen2")
        for block in model.model.layers:
            block.self_attn.k_proj.register_forward_pre_hook(lambda _, args: args[0] * 2)
            block.mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0].sin())
        self.assert_matches_one_process(model, Layout(tp=2, recompute="selective"), [tiny.batch()])

    def test_whole_matmuls_as_over_many_ranks(self):
        for by_messages in (collectives.by_messages, lambda *_: False):
            with (
                mock.patch.object(async_tp, "MAX_SPLIT", 1),
                mock.patch.object(collectives, "by_messages", by_messages),
            ):
                self.assert_matches_one_process(tiny.tiny("qwen2"), Layout(tp=2), [tiny.batch()])

    def test_one_row_and_frozen_layers(self):
        model = tiny.tiny("llama")
        for name, weight in model.named_parameters():
            weight.requires_grad_(
                any(part in name for part in ("0.self_attn.o_", "0.mlp.up", "1.self_attn.k_"))
            )
        self.assert_matches_one_process(model, Layout(tp=2, microbatches=8), [tiny.batch()])
