"""The private torch names that a dry run needs."""

from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.distributed import ProcessGroup
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.optim import adam
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
fake_store = FakeStore
READ, COPY_TO, GROUPED_MM = aten._local_scalar_dense.default, aten._to_copy.default, aten._grouped_mm.default

# Checks that turn the meta device away, as (owner, name).
META_REFUSALS = [(FSDPParamGroup, "_validate_no_meta_params"), (adam, "_device_dtype_check_for_fused")]


class DispatchMode(TorchDispatchMode):
    """Without the wrapper that hides a mode from the compiler, which takes a fifth of a dry run's time."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def schema(op: Any) -> Any:
    return op._schema


def finished_work() -> Any:
    return FakeWork().boxed()


def group_among(args: tuple[Any, ...]) -> ProcessGroup:
    """The group of a c10d operator: the first of its arguments that is an object."""
    return ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata
