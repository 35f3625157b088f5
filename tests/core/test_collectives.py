import torch
import torch.distributed as dist

from tests.ranks import RanksTest
from torch_5d.core.comm import collectives


class TestCollectives(RanksTest):
    world_size = 3

    def of_rank(self, rank):
        return torch.arange(36.0).view(2, 6, 3) + 100 * rank

    def test_gather_and_sums(self):
        group, mine = dist.group.WORLD, self.of_rank(self.rank)
        everyone = [self.of_rank(rank) for rank in range(3)]
        for dim in (0, 1, -1):
            self.assertEqual(collectives.all_gather(mine, dim, group), torch.cat(everyone, dim))
        self.assertEqual(collectives.reduce_scatter(mine, 1, group), sum(everyone).chunk(3, 1)[self.rank])
        self.assertEqual(collectives.all_reduce(mine, group), sum(everyone))
        self.assertEqual(mine, self.of_rank(self.rank))

    def test_all_to_all_with_a_rank_that_gets_nothing(self):
        rows = torch.full((3, 2), float(self.rank))
        out, pending = collectives.all_to_all(rows, [0, 1, 2], [self.rank] * 3, dist.group.WORLD)
        pending.wait()
        self.assertEqual(out[:, 0], torch.arange(3.0).repeat_interleave(self.rank))
