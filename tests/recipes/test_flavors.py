"""Our table of flavors against the installed torchtitan's own models."""

import importlib

import pytest
import torch

from torch_5d.recipe.architecture import config_from, empty_model
from torch_5d.recipe.flavors import FLAVORS, flavor_values
from torch_5d.titan import release


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAVORS)
def test_every_flavor_has_torchtitans_parameters(name):
    if release.installed() != "0.2.2":
        pytest.skip("needs torchtitan 0.2.2")
    release.binding()
    spec = importlib.import_module(f"torchtitan.models.{name}").get_train_spec()
    for flavor, arguments in spec.model_args.items():
        arguments.moe_impl = "standard"  # torchtitan's trainer sets it.
        with torch.device("meta"):
            theirs = sum(weight.numel() for weight in spec.model_cls(arguments).parameters())
        ours = empty_model(config_from(flavor_values(name, flavor, 4096), {}), "float32")
        assert ours.num_parameters() == theirs, flavor
