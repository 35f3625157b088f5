import gc
import math
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.checkpoint.support import FAMILIES, assert_same, build, read, read_box, tensors
from torch_5d.core.errors import PlanError
from torch_5d.weights.deferred_init import deferred_tensor, recorder
from torch_5d.weights.sources import open_source


class Custom(nn.Module):
    """One weight of several tiles, and one buffer, set by `init`."""

    def __init__(self, init, shape=(70, 1100), device="meta", dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_buffer("b", torch.empty(8, device=device), persistent=False)
        self.init = init

    @torch.no_grad()
    def init_weights(self):
        self.b.fill_(1)
        self.init(self)


def really(init, **options):
    torch.manual_seed(0)
    model = Custom(init, device="cpu", **options)
    model.init_weights()
    return tensors(model)


def assert_same_distribution(actual, expected, name=""):
    """Kolmogorov-Smirnov's test, at a level of 1e-6."""
    a, b = (x.detach().flatten().double().sort().values for x in (actual, expected))
    both = torch.cat([a, b])
    distance = (torch.searchsorted(a, both) - torch.searchsorted(b, both)).abs().max() / len(a)
    assert distance < 2.7 * math.sqrt(2 / len(a)), name
    assert a.std().item() == pytest.approx(b.std().item(), rel=6 / math.sqrt(len(a))), name


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_model_is_initialised_as_by_its_constructor(family):
    torch.manual_seed(0)
    real = build(family, "cpu")
    values = read(build(family))
    assert_same(read(build(family), parts=2), values)
    for name, expected in tensors(real).items():
        if isinstance(expected, nn.Parameter) and expected.min() < expected.max():
            assert_same_distribution(values[name], expected, name)
            assert_same((values[name] == 0).all(-1), (expected == 0).all(-1))
        else:
            assert_same(values[name], expected)
    tied = real.lm_head.weight is real.get_input_embeddings().weight
    assert torch.equal(values["lm_head.weight"], next(iter(values.values()))) == tied


def test_model_moved_to_meta_after_it_was_initialised():
    moved = build("mixtral", "cpu").to("meta")
    assert_same(read(moved), read(build("mixtral")))


def test_transformers_model_inside_a_plain_module():
    values = read(nn.Sequential(build("llama")))
    assert values["0.lm_head.weight"][4:].std() == pytest.approx(0.02, rel=0.05)
    assert not values["0.lm_head.weight"][3].any()


def test_model_and_global_generator_are_untouched():
    def init(m):
        m.w = nn.Parameter(torch.randn(70, 1100))
        m.b = torch.rand(8)
        m.extra = 1

    model = Custom(init)
    before, state = tensors(model), torch.get_rng_state()
    values = read(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(tensor is before[name] for name, tensor in tensors(model).items())
    assert not hasattr(model, "extra")
    torch.rand(1)
    assert_same(read(model), values)
    assert not any(torch.equal(other, values[name]) for name, other in read(model, seed=1).items())


def test_no_two_rows_of_tiles_experts_or_layers_are_alike():
    values = read(build("mixtral", hidden_size=2048, head_dim=2, num_local_experts=3, intermediate_size=16))
    rows = torch.cat([v.view(-1, 1024) for name, v in values.items() if "gate_up" in name])
    correlation = torch.corrcoef(rows).fill_diagonal_(0)
    assert correlation.abs().max() < 0.2


def test_tiles_differ_when_their_first_seeds_collide(monkeypatch):
    seeds = deferred_tensor.seeds
    monkeypatch.setattr(deferred_tensor, "seeds", lambda key: (0, seeds(key)[1]))
    w = read(Custom(lambda m: m.w.normal_(), (32, 1024)))["w"]
    assert torch.corrcoef(w.view(2, -1))[0, 1].abs() < 0.05


RANDOM = {
    "uniform": lambda m: nn.init.uniform_(m.w, -1, 3),
    "truncated": lambda m: nn.init.trunc_normal_(m.w, std=2, a=-1, b=3),
    "truncated narrowly": lambda m: nn.init.trunc_normal_(m.w, a=0.1, b=0.4),
    "kaiming": lambda m: nn.init.kaiming_normal_(m.w, mode="fan_out"),
    "xavier": lambda m: nn.init.xavier_uniform_(m.w),
    "scaled": lambda m: m.w.data.normal_().mul_(0.1).add_(2),
    "transcendental": lambda m: m.w.uniform_(-0.9, 0.9).erfinv_().exp_().clamp_(max=2),
    "halves": lambda m: [half.normal_(i, 1 + i) for i, half in enumerate(m.w.chunk(2, dim=1))],
    "flat": lambda m: m.w.view(-1).normal_(),
    "heads": lambda m: [head.normal_(i) for i, head in enumerate(m.w.view(7, -1))],
    "fresh": lambda m: m.w.copy_(torch.randn_like(m.w) * 0.5 + torch.rand(70, 1100)),
    "assigned": lambda m: setattr(m.w, "data", torch.normal(1.0, 2.0, (1100, 70)).t()),
    "through double": lambda m: m.w.copy_(torch.empty_like(m.w, dtype=torch.float64).normal_().float()),
}


@pytest.mark.parametrize("case", RANDOM)
def test_random_initialiser_is_replayed_by_tiles(case, monkeypatch):
    monkeypatch.setattr(recorder, "WHOLE_BYTES", 0)
    values = read(Custom(RANDOM[case]))
    assert_same_distribution(values["w"], really(RANDOM[case])["w"])
    assert_same(read(Custom(RANDOM[case]), parts=3), values)


def ramp(m):
    return m.w.copy_(torch.arange(m.w.numel()).view_as(m.w))


def reused_scratch(m):
    row = torch.ones(1100)
    for i in range(70):
        m.w[i] = row.add_(1)


EXACT = {
    "slices": lambda m: (nn.init.ones_(m.w), m.w[3].zero_(), m.w[10:40, 1000:].mul_(3), m.w[:, 5].fill_(2)),
    "steps": lambda m: (m.w[:, 0::2].fill_(1), m.w[:, 1::2].fill_(2)),
    "broadcast": lambda m: ramp(m).mul_(torch.arange(70.0)[:, None]).sub_(m.w[2].clone()),
    "transposed": lambda m: ramp(m)[:60, 1030:].t().copy_(m.w[:, :60] + 1),
    "transposed in place": lambda m: ramp(m).detach().t_().unsqueeze_(0)[0, 1050].zero_(),
    "eye": lambda m: nn.init.eye_(m.w),
    "triangle": lambda m: m.w.fill_(2).triu_(),
    "indexed": lambda m: ramp(m).__setitem__([1, 5], 0),
    "reduced": lambda m: ramp(m).div_(m.w.max().item()),
    "scratch": reused_scratch,
    "buffer": lambda m: (m.w.zero_(), setattr(m, "b", torch.arange(8.0, device=m.b.device).cos())),
}


@pytest.mark.parametrize("case", EXACT)
def test_deterministic_initialiser_is_exact(case):
    assert_same(read(Custom(EXACT[case]), parts=3), really(EXACT[case]))


def test_small_orthogonal_weight():
    w = read(Custom(lambda m: nn.init.orthogonal_(m.w), (16, 32)), parts=2)["w"]
    torch.testing.assert_close(w @ w.T, torch.eye(16))


def test_sixteen_bits_round_the_same_values():
    full, half = (read(Custom(RANDOM["kaiming"], dtype=d))["w"] for d in (torch.float32, torch.bfloat16))
    assert_same(half, full.bfloat16())


@pytest.mark.parametrize("shape", [(), (0, 4), (1,), (3, 1, 2)])
def test_degenerate_shapes(shape):
    w = read(Custom(lambda m: m.w.uniform_(1, 2).neg_(), shape), parts=4)["w"]
    assert w.shape == shape and ((w <= -1) & (w >= -2)).all()


def test_stock_modules_then_the_roots_own_initialiser():
    class Net(nn.Sequential):
        def _init_weights(self, module):
            if isinstance(module, nn.Conv1d):
                nn.init.dirac_(module.weight)

    def net():
        return Net(
            nn.Embedding(99, 64, 0), nn.TransformerEncoderLayer(64, 2, 64), nn.Conv1d(4, 4, 3, bias=False)
        )

    torch.manual_seed(0)
    real = net()
    real.apply(real._init_weights)
    with torch.device("meta"):
        model = net()
    values = read(model)
    for name, expected in tensors(real).items():
        check = assert_same if len(expected.unique()) <= 2 else assert_same_distribution
        check(values[name], expected)
    assert not values["0.weight"][0].any()


def test_real_tensors_keep_their_values_beside_meta_ones():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    weight = model[0].weight.clone()
    assert_same(read(model, parts=3)["0.weight"], weight)
    assert_same(model[0].weight, weight)


def test_source_does_not_keep_the_model_alive():
    model = Custom(RANDOM["truncated"])
    source, alive = open_source(model, None, 0), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    source.fill("b", (slice(0, 1),), out := torch.empty(1))
    assert out == 1


@pytest.mark.parametrize("box", [(slice(500, 628), slice(6656, 13312)), (slice(16, 32), slice(0, 53248))])
def test_work_follows_the_box(box, monkeypatch):
    drawn, apply = [], deferred_tensor.Draw.apply
    monkeypatch.setattr(
        deferred_tensor.Draw, "apply", lambda *args: (drawn.append(args[1].numel()), apply(*args))
    )
    out = read_box(Custom(lambda m: m.w.copy_(torch.randn(m.w.shape) / 50), (16384, 53248)), "w", box)
    assert out.std() == pytest.approx(0.02, rel=0.01)
    assert out.numel() <= sum(drawn) <= 1.25 * out.numel()


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda m: None, "w is on the meta device, and nothing initialises it"),
        (lambda m: m.w.mul_(2), "w is on the meta device, and nothing initialises it"),
        (lambda m: m.w[1:].normal_(), "w .* only a part of it is initialised"),
        (lambda m: m.w.copy_(torch.empty_like(m.w) * 2), "w .* nothing initialises it"),
        (lambda m: m.w.copy_(torch.empty(4096)), "w .* computed from a tensor that has no values"),
        (lambda m: m.w.copy_(torch.arange(4096, device="meta")), "w .* a tensor that has no values"),
        (lambda m: nn.init.orthogonal_(m.w.normal_()), "w .* cannot be replayed by tiles, and 16,777,216"),
        (lambda m: m.w.normal_().div_(m.w.norm()), "w .* cannot be replayed by tiles"),
        (lambda m: m.w.normal_().sum().item(), "cannot be recorded .* w is on the meta device"),
        (lambda m: m.w.normal_(std=-1), "The initialiser of w fails .*std"),
        (lambda m: m.w.copy_(torch.ones(3)), "cannot be recorded .*4096"),
        (lambda m: setattr(m, "b", torch.ones(3)), r"b changes shape from \[8\] to \[3\]"),
    ],
)
def test_refusals(init, message):
    model = Custom(init, (4096, 4096))
    weight = model.w
    with pytest.raises(PlanError, match=message):
        open_source(model, None, 0)
    assert model.w is weight


def test_initialiser_of_a_stored_weight_need_not_be_replayable(tmp_path):
    save_file({"w": torch.full((3, 2**21), 2, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    values = read(Custom(lambda m: nn.init.orthogonal_(m.w), (3, 2**21)), tmp_path)
    assert (values["w"] == 2).all() and (values["b"] == 1).all()


def test_whole_tensors_are_limited_in_all(monkeypatch):
    monkeypatch.setattr(recorder, "WHOLE_BYTES", 2**20)
    assert read(Custom(ramp))["w"][-1, -1] == 76999
    with pytest.raises(PlanError, match=r"w .* over 1 MiB"):
        read(Custom(ramp, (700, 1100)))


def test_unregistered_meta_tensor_is_refused():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].table = torch.empty(3, device="meta")
    with pytest.raises(PlanError, match=r"0\.table is on the meta device, but is neither"):
        read(model)
