"""Batches as the collators of transformers and TRL make them. The reference is each example alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import BatchEncoding, DataCollatorWithFlattening
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import torch_5d as t5
from tests.invariant import assert_same_gradients, gradients, plain_loss
from tests.tiny import tiny

EXAMPLES = [[3, 4, 5, 6, 7], [3, 4, 9], [8], [10, 11, 12, 13, 14, 15, 16]]
EVERYTHING = {"return_flash_attn_kwargs": True, "return_seq_idx": True}


def collated(collator):
    return collator([{"input_ids": ids} for ids in EXAMPLES])


def assert_like_examples(alone, batch, examples=None, family="gpt2", **plan):
    model = tiny(family)
    parallel = alone(copy.deepcopy(model), **plan)
    expected = plain_loss(model, examples or [{"input_ids": torch.tensor([ids])} for ids in EXAMPLES])
    expected.backward()
    torch.testing.assert_close(parallel.forward_backward(batch), expected.detach())
    assert_same_gradients(t5.full_state_dict(parallel, grads=True), gradients(model))


@pytest.mark.parametrize("repack", [True, False])
@pytest.mark.parametrize(
    "collator",
    [
        DataCollatorWithFlattening(**EVERYTHING),
        DataCollatorWithFlattening(return_position_ids=False, return_seq_idx=True),
        DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True),
        DataCollatorForLanguageModeling(0, pad_to_multiple_of=8),
        DataCollatorForLanguageModeling(0, padding_free=True, pad_to_multiple_of=24),
    ],
)
def test_examples(alone, collator, repack):
    assert_like_examples(alone, collated(collator), repack=repack)


def test_trls_packed_rows(alone):
    rows = [{"input_ids": a + b, "seq_lengths": [len(a), len(b)]} for a, b in (EXAMPLES[:2], EXAMPLES[:1:-1])]
    rows[0] = {"input_ids": rows[0]["input_ids"] + [1], "seq_lengths": [5, 3, 1]}
    assert_like_examples(alone, DataCollatorForLanguageModeling(0)(rows), microbatches=2)


def test_positions_may_run_on_through_documents(alone):
    batch = collated(DataCollatorWithFlattening(**EVERYTHING)) | {"position_ids": torch.arange(16)[None]}
    assert_like_examples(alone, batch, family="llama")


def test_trls_preference_pairs_count_their_completions(alone):
    pair = {"prompt_ids": [3, 4, 5, 6], "chosen_ids": [7, 8, 9], "rejected_ids": [10, 11]}
    batch, model = DataCollatorForPreference(0)([pair]), tiny("llama")
    logits = model(batch["input_ids"]).logits[:, :-1].detach()
    expected = F.pad(-F.cross_entropy(logits.mT, batch["input_ids"][:, 1:], reduction="none"), (1, 0))
    parallel = alone(model)
    torch.testing.assert_close(parallel.log_probs(batch), expected * batch["completion_mask"])
    assert parallel.metrics["computed_tokens"] == 4 + 2 + 1


def test_token_types_are_left_aside_only_by_a_model_that_would(alone):
    ids = torch.tensor(EXAMPLES[:1])
    batch = BatchEncoding({"input_ids": ids, "token_type_ids": ids * 0, "special_tokens_mask": ids * 0})
    assert_like_examples(alone, batch, [{"input_ids": ids}], "llama")
    with pytest.raises(ValueError, match="unknown key 'token_type_ids'"):
        alone(tiny("gpt2")).evaluate(batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12])}, "runs from 0 to 12. .* the 16 tokens"),
        (
            {"cu_seq_lens_k": torch.tensor([0, 5, 16])},
            "cu_seq_lens_k and cu_seq_lens_q disagree .* token 8 of",
        ),
        ({"cu_seq_lens_q": [0, 16]}, "is a list"),
        ({"seq_idx": torch.zeros(16, dtype=torch.int32)}, r"shaped like input_ids, \(1, 16\)"),
        ({"position_ids": torch.arange(16)[None] % 4}, "position_ids and .* disagree .* token 4 of row 0"),
        ({"completion_mask": torch.ones(3)}, "completion_mask has the shape"),
    ],
)
def test_boundaries_that_cannot_be_right(alone, change, message):
    with pytest.raises(ValueError, match=message):
        alone(tiny("llama")).evaluate(collated(DataCollatorWithFlattening(**EVERYTHING)) | change)
