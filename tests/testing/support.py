import pytest

import torch_5d as t5
from torch_5d.core.mesh import DIMENSIONS


def check(model, **settings):
    """With the plan's fields among the keywords."""
    own = {key: settings.pop(key) for key in (*DIMENSIONS, "spec", "batch", "loss_fn") if key in settings}
    return t5.testing.check(model, t5.Plan(**settings), **own)


def found(model, **settings):
    with pytest.raises(t5.testing.Mismatch) as caught:
        check(model, **settings)
    return caught.value.report
