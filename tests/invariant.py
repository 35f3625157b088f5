"""The comparison with the plain model in one process."""

import contextlib
import copy
import dataclasses
import pathlib
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize

import torch_5d as t5
from tests import tiny
from tests.ranks import RanksTest

_MESH = ("pp", "dp_replicate", "dp", "cp", "tp")


class Layout:
    """A mesh and a plan in one set of keywords. dp takes the ranks that are left."""

    def __init__(self, **settings):
        self.settings = settings

    def __str__(self):
        return "_".join(f"{key}{value}" for key, value in self.settings.items()).replace("-", "") or "default"

    def apply(self, model, **options):
        mesh = t5.init_mesh(**{key: value for key, value in self.settings.items() if key in _MESH})
        plan = t5.Plan(**{key: value for key, value in self.settings.items() if key not in _MESH})
        return t5.parallelize(model, mesh, plan, **options)


def layouts(*cases):
    return parametrize("layout", cases, name_fn=str)


def share(batch, model):
    """This rank's rows of a global batch."""
    if isinstance(batch, list):
        return [share(one, model) for one in batch]
    return {
        key: share(x, model) if isinstance(x, dict) else x.tensor_split(model.data_size)[model.data_rank]
        for key, x in batch.items()
    }


def plain_logits(model, batch):
    if not hasattr(model, "config"):
        return model(batch["input_ids"], **{key: batch[key] for key in ["position_ids"] if key in batch})
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
    return model(**inputs, use_cache=False).logits


def default_labels(batch):
    labels = batch["input_ids"].clone()
    if "attention_mask" in batch:
        labels[(batch["attention_mask"] == 0) | (batch["attention_mask"].cumsum(1) == 1)] = -100
    if "position_ids" in batch:
        labels[batch["position_ids"] == 0] = -100
    return labels


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


def plain_loss(model, batch, loss_fn=None):
    total, tokens = 0, 0
    for one in batch if isinstance(batch, list) else [batch]:
        targets = (one["labels"] if "labels" in one else default_labels(one))[:, 1:]
        counted = targets != -100
        extras = {key: x[:, 1:][counted] for key, x in one.get("extras", {}).items()}
        losses = (loss_fn or cross_entropy)(
            plain_logits(model, one)[:, :-1][counted], targets[counted], **extras
        )
        total = (
            total + (losses * one["loss_weights"][:, 1:][counted] if "loss_weights" in one else losses).sum()
        )
        tokens += int(counted.sum())
    return total / max(tokens, 1)


def gradients(model):
    """Zeros for an expert that got no token. An indexer has none."""
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    trained = ((name, p) for name, p in trained if p.grad is not None or "indexer." not in name)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}


@dataclasses.dataclass
class Tolerance:
    own: float = 1e-4  # of each gradient's norm
    whole: float = 1e-6  # of the whole gradient's


def assert_same_gradients(ours, theirs, tolerance=None):
    tolerance = tolerance or Tolerance()
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    whole = torch.stack([x.double().norm() for x in theirs.values()]).norm()
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape, name
        error = (ours[name] - expected).norm()
        allowed = tolerance.own * expected.norm() + tolerance.whole * whole
        assert error <= allowed, f"The gradient of {name} is off by {error:.3g}, of {expected.norm():.3g}"
    return whole


def assert_copies_identical(model):
    """Along each axis that a parameter is replicated over, bit for bit."""
    marks = {}
    for name, p in model.named_parameters():
        place = zip(p.placements, p.device_mesh.get_coordinate(), strict=True)
        shard = tuple(0 if placement == Replicate() else index for placement, index in place)
        marks[name, shard] = p.to_local().detach().flatten().view(torch.uint8).tolist()
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {key: hash(tuple(bits)) for key, bits in marks.items()})
    first = {}
    for key, bits in (item for theirs in everyone for item in theirs.items()):
        assert first.setdefault(key, bits) == bits, f"Copies of {key[0]} differ"


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.3)


class InvariantTest(RanksTest):
    def __init_subclass__(cls, **kwargs):
        super().__init_subclass__(**kwargs)
        instantiate_parametrized_tests(cls)

    @contextlib.contextmanager
    def folder(self):
        """A temporary one that all ranks share."""
        with tempfile.TemporaryDirectory() as own:
            names = [own]
            dist.broadcast_object_list(names)
            try:
                yield pathlib.Path(names[0])
            finally:
                dist.barrier()

    def assert_step(self, parallel, plain, batch, loss_fn=None, own=None):
        """One call's loss, raw gradients and norm. Both models' gradients are clipped afterwards."""
        loss = parallel.forward_backward(own or share(batch, parallel), loss_fn=loss_fn)
        expected = plain_loss(plain, batch, loss_fn)
        expected.backward()
        grads, norm = t5.full_state_dict(parallel, grads=True), parallel.clip_grad_norm_(0.5)
        expected_norm = assert_same_gradients(grads, gradients(plain))
        self.assertEqual(loss, expected.detach(), rtol=1e-5, atol=1e-6)
        self.assertEqual(norm.item(), expected_norm.item(), rtol=1e-4, atol=0)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)

    def assert_matches_one_process(self, model, layout, batches=None, loss_fn=None, **options):
        """Over three steps of clipped SGD, which unlike Adam hides no wrong scale."""
        plain = copy.deepcopy(model)
        parallel = layout.apply(model, **options)
        optimizers = sgd(parallel), sgd(plain)
        for batch in batches or [tiny.batch(seed) for seed in range(3)]:
            self.assert_step(parallel, plain, batch, loss_fn)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        self.assertEqual(t5.full_state_dict(parallel), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)
        assert_copies_identical(parallel)
        return parallel
