"""What one rank finds or suffers, made known to all, so that they take the same branch."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torch_5d.core.comm import collectives
from torch_5d.core.comm.rank_errors import RankError, any_failed, has_peers, raise_on_all_ranks
from torch_5d.core.mesh import world
from torch_5d.model import watched
from torch_5d.recipe.errors import InputError, Interruption, RunError
from torch_5d.weights.errors import CheckpointError

T = TypeVar("T")


def is_coordinator() -> bool:
    return not has_peers() or dist.get_rank() == 0


def from_coordinator(work: Callable[[], T]) -> T:
    """Rank 0's result or error, on all ranks. Others may see a shared file system late."""
    outcome: list[Any] = [None, None]
    if is_coordinator():
        try:
            outcome[0] = work()
        except (InputError, CheckpointError) as error:
            outcome[1] = error
        except OSError as error:
            outcome[1] = Interruption(f"The run's folder cannot be used: {error}.")
    if has_peers():
        dist.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    result: T = outcome[0]
    return result


class _Heard(BaseException):
    """Carries a rank's error past the handlers of the code that was interrupted by it."""


class Consensus:
    """Inside `sharing_errors`, ranks must meet only through this object."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.error: Exception | None = None  # The last one that was raised on all ranks.
        self._sharing = False

    def total(self, numbers: list[int]) -> list[int]:
        """Each number's sum over the ranks."""
        self._check()
        if not has_peers():
            return numbers
        with watched(self.model, "the training loop"):
            own = torch.tensor(numbers, dtype=torch.long, device=self.device)
            return collectives.all_reduce(own, world()).tolist()

    def share(self, value: T) -> T:
        """Rank 0's."""
        self._check()
        with watched(self.model, "the training loop"):
            return from_coordinator(lambda: value)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error inside it on any rank is raised on all, which can then still save together."""
        self._sharing = True
        try:
            try:
                yield
            except RankError:
                raise
            except Exception as error:
                self._check(_typed(error))
            self._check()
        except _Heard:
            assert self.error is not None
            raise self.error from None
        finally:
            self._sharing = False

    def _check(self, error: Exception | None = None) -> None:
        """Comes before each collective, in which a rank that has failed would be missing."""
        if not self._sharing:
            return
        with watched(self.model, "the training loop"):
            if any_failed(error, self.device)[0]:
                try:
                    raise_on_all_ranks(error, located=True)
                except (InputError, RunError) as heard:
                    self.error = heard
                    raise _Heard from None


def _typed(error: Exception) -> Exception:
    if isinstance(error, InputError | RunError):
        return error
    cause = f" {error}." if isinstance(error, OSError) else f"\n{traceback.format_exc()[-8000:]}"
    return Interruption(f"Rank {dist.get_rank()} cannot read its data.{cause}")
