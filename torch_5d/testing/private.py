"""Private torch names."""

import ctypes

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def forget_process_groups() -> None:
    """In a forked child. The groups are kept alive: freeing one waits for threads that the fork lacks."""
    if not dist.is_initialized():
        return
    world = distributed_c10d._world
    for group in world.pg_map:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    for table in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config):
        table.clear()
    for tags in (world.pg_to_tag, world.tags_to_pg):
        tags.clear()
    world.group_count = 0
    distributed_c10d._update_default_pg(None)
    torch._C._distributed_c10d._unregister_all_process_groups()
