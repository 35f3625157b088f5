import copy
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, ByT5Tokenizer

import torch_5d as t5
from tests.docs.programs import ROOT, run
from tests.invariant import InvariantTest, Layout, assert_same_gradients, gradients, layouts, share
from tests.tiny import batch, randomise, tiny

EXAMPLES = ROOT / "examples"
pytestmark = pytest.mark.slow


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


def test_the_gpt_passes_the_check(tmp_path):
    output = run(EXAMPLES / "gpt.py", tmp_path, arguments=["--check"])
    assert "in packed documents" in output
    assert "PASSED" in output


def test_the_gpt_learns(tmp_path):
    first, *_, last = losses(run(EXAMPLES / "gpt.py", tmp_path, ranks=4))
    assert last < first - 1


@pytest.mark.long
def test_the_hand_composed_example_learns(tmp_path):
    first, *_, last = losses(run(EXAMPLES / "by_hand.py", tmp_path, ranks=16))
    assert last < first - 1


def test_dpo_starts_at_log_2_and_falls(tmp_path):
    tiny("llama", vocab_size=384).save_pretrained(tmp_path / "model")
    ByT5Tokenizer().save_pretrained(tmp_path / "model")
    first, second, third = losses(run(EXAMPLES / "dpo.py", tmp_path, ranks=2, arguments=["model"]))
    assert 0.6931 == first > second > third


def test_grpo_trains_and_saves_a_plain_model(tmp_path):
    start = tiny("llama", vocab_size=384, max_position_embeddings=256)
    start.generation_config.eos_token_id = list(range(1, 40))  # So that answers differ in length.
    start.save_pretrained(tmp_path / "model")
    ByT5Tokenizer(chat_template="{{ messages[0].content }}").save_pretrained(tmp_path / "model")
    output = run(EXAMPLES / "grpo.py", tmp_path, ranks=2, arguments=["model"])
    assert len(re.findall(r"'reward': '-\d", output)) == 8
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "outputs/grpo").state_dict()
    assert not any(x.equal(trained[name]) for name, x in start.state_dict().items())


class TestByHand(InvariantTest):
    world_size = 16

    def test_all_five_dimensions_meet_the_invariant(self):
        example = runpy.run_path(str(EXAMPLES / "by_hand.py"))
        plain, rows = randomise(example["build"]()), batch(rows=8, length=16, vocabulary=256)["input_ids"]
        model, mesh = copy.deepcopy(plain), t5.init_mesh(pp=2, dp=2, cp=2, tp=2)
        stages, schedule = example["compose"](model, mesh)
        for _ in range(2):  # The second step reuses the first one's shapes, and adds to its gradients.
            expected = plain(rows, labels=rows).loss
            expected.backward()
            loss = example["forward_backward"](schedule, mesh, rows.chunk(2)[mesh.get_local_rank("dp")])
            self.assertEqual(loss, expected, rtol=1e-5, atol=0)
        held = set(stages.parameters())
        ours = {name: x.grad.full_tensor() for name, x in model.named_parameters() if x in held}
        self.assertGreater(len(ours), 20)
        assert_same_gradients(ours, {name: x for name, x in gradients(plain).items() if name in ours})


def test_the_student_nears_its_teacher(tmp_path):
    for family in ("qwen3", "llama"):
        tiny(family, vocab_size=384).save_pretrained(tmp_path / family)
    ByT5Tokenizer().save_pretrained(tmp_path / "qwen3")
    output = run(EXAMPLES / "distil.py", tmp_path, ranks=2, arguments=["qwen3", "llama"])
    first, second, third = losses(output)
    assert first > second > third > 0


class TestDpo(InvariantTest):
    world_size = 4

    @layouts(Layout(pp=2, microbatches=3), Layout(cp=2, tp=2))
    def test_gradients_are_those_of_plain_dpo(self, layout):
        dpo_backward = runpy.run_path(str(EXAMPLES / "dpo.py"))["dpo_backward"]
        plain, pairs = tiny("llama"), batch(rows=8)
        reference = torch.linspace(-30, -5, 8)[torch.tensor([0, 3, 7, 2, 5, 4, 1, 6])]

        logits = plain(pairs["input_ids"]).logits[:, :-1].transpose(1, 2)
        gain = -F.cross_entropy(logits, pairs["labels"][:, 1:], reduction="none").sum(1) - reference
        expected = -F.logsigmoid(0.1 * (gain[0::2] - gain[1::2]))
        model = layout.apply(copy.deepcopy(plain))
        expected.mean().backward()

        own = share({"reference": reference, "losses": expected.detach()}, model)
        self.assertEqual(dpo_backward(model, share(pairs, model), own["reference"], pairs=4), own["losses"])
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
