import math

from hypothesis import given, settings
from hypothesis import strategies as st

from torch_5d import Plan
from torch_5d.core.errors import divisors
from torch_5d.core.mesh import DIMENSIONS
from torch_5d.models.shrink_layout import MAX_RANKS
from torch_5d.plan import resolve
from torch_5d.testing.layouts import CheckedLayout


def layout(plan=None, **sizes):
    return CheckedLayout.of(dict.fromkeys(DIMENSIONS, 1) | {"dp": -1} | sizes, plan or Plan())


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.sampled_from([1, 2, 3, 6, 8, 64]), min_size=5, max_size=5), st.integers(0, 99))
def test_a_shrunk_layout_runs_and_keeps_its_dimensions(sizes, pick):
    options = divisors(math.prod(sizes[2:]))
    large = layout(Plan(ep=options[pick % len(options)]), **dict(zip(DIMENSIONS, sizes, strict=True)))
    small = large.shrunk()
    resolve(small.plan, small.mesh, 1)
    assert small.ranks <= MAX_RANKS
    assert large.settings.keys() - small.settings.keys() == ({"dp_replicate"} if min(sizes) > 1 else set())
    assert large.mesh["pp"] % 2 or small.mesh["pp"] % 2 == 0  # as dualpipe needs


def test_experts_get_the_ranks_that_they_need():
    assert str(layout(Plan(ep=4), tp=2)) == "dp=2 tp=2 ep=4"
    assert str(layout(Plan(ep=2), tp=2).without("tp")) == "dp=2 ep=2"


def test_a_pipelines_settings_go_with_it():
    assert str(layout(Plan(schedule="dualpipe", zero=2), pp=2, cp=2).without("pp")) == "cp=2 zero=2"
