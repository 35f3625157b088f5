import pytest
import torch.distributed as dist

import torch_5d as t5


@pytest.fixture(scope="module")
def alone():
    """Lays a model over a world of one, in this process."""
    mesh = t5.init_mesh(device="cpu")
    yield lambda model, spec=None, **plan: t5.parallelize(model, mesh, t5.Plan(**plan), spec=spec)
    dist.destroy_process_group()
