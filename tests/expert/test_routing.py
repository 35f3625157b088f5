import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

import torch_5d as t5


def test_deepseek_v3_settings_pick_what_transformers_picks():
    torch.manual_seed(0)
    theirs = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=32))
    ours = t5.Router(32, 256, 8, t5.Routing(nodes=8, max_nodes=4), score="sigmoid", scale=2.5)
    theirs.weight.data.normal_(std=0.3)
    theirs.e_score_correction_bias.normal_(std=0.1)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2000, 32)
    dense = [torch.zeros(2000, 256).scatter(1, index, weights) for _, weights, index in (ours(x), theirs(x))]
    torch.testing.assert_close(*dense)
    assert dense[0].view(2000, 8, 32).any(2).sum(1).max() == 4


def test_a_node_is_scored_by_as_many_experts_as_a_token_takes_from_it():
    router = t5.Router(8, 8, 3, t5.Routing(nodes=2, max_nodes=1), score="sigmoid")
    router.weight.data = torch.eye(8)
    scores = torch.tensor([0.9, 0.9, 0.1, 0.1, 0.7, 0.7, 0.7, 0.1])
    assert sorted(router(scores.logit())[2].tolist()) == [4, 5, 6]


def test_no_token_leaves_its_nodes_under_a_negative_bias():
    torch.manual_seed(0)
    router = t5.Router(8, 16, 4, t5.Routing(nodes=4, max_nodes=1))
    router.e_score_correction_bias -= 5
    nodes = router(torch.randn(100, 8))[2] // 4
    assert (nodes == nodes[:, :1]).all()


def test_the_bias_of_a_16_bit_router_follows_exact_counts():
    router = t5.Router(8, 2, 1, t5.Routing(bias_rate=1e-3)).bfloat16()
    router.e_score_correction_bias += 1
    router.update_bias(torch.tensor([1001, 999]))
    torch.testing.assert_close(router.e_score_correction_bias, torch.tensor([0.999, 1.001]))


def test_the_balance_loss_is_its_weight_when_even_and_more_when_not():
    router = t5.Router(8, 4, 1, t5.Routing(balance_loss=0.5))
    for index, expected in ((torch.arange(4), 0.5), (torch.zeros(4, dtype=torch.long), 2.0)):
        logits = 100.0 * torch.eye(4)[index][None]
        assert router.balance_loss(logits, index.view(1, 4, 1)).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: t5.Router(8, 8, 2, t5.Routing(8, 1)),
            "reaches 1 experts, but a token takes 2. Use max_nodes=2",
        ),
        (lambda: t5.Router(8, 8, 2, t5.Routing(3)), "does not divide the 8 experts. Use nodes=2 or nodes=4"),
        (lambda: t5.Routing(2, 3), "1 <= max_nodes <= nodes"),
        (lambda: t5.Routing(bias_rate=-1), "bias_rate=-1"),
        (lambda: t5.Routing(capacity_factor=0), "capacity_factor=0"),
        (lambda: t5.Router(8, 8, 2, score="sigmod"), "Did you mean 'sigmoid'"),
    ],
)
def test_impossible_settings(make, message):
    with pytest.raises(t5.PlanError, match=message):
        make()
