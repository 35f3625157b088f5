"""The check, for a vision-language model."""

from unittest import mock

import pytest

from tests.models import vision_zoo
from tests.testing.support import check, found
from torch_5d.runtime.tower import Tower

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_its_batches_have_images(name):
    config = vision_zoo.stock(name, pad_token_id=0)
    config.architectures = [type(vision_zoo.build(name)).__name__]
    report = check(config, dp=2)
    assert ["images" in x.batch for x in report.comparisons] == [True, True]
    assert all(x.size for x in report.comparisons[1].gradients if "patch_embed" in x.name)


def test_a_fault_in_the_tower_shows():
    exchange = Tower._exchange

    def reversing(self, sent, received, x):
        return exchange(self, sent, received, x).flip(0)

    with mock.patch.object(Tower, "_exchange", reversing):
        assert found(vision_zoo.build("llava"), cp=2).causes == ["cp=2"]
