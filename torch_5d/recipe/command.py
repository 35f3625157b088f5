"""What commands share: counting ranks, and reporting. It imports no torch."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch_5d.core.errors import PlanError
from torch_5d.recipe.errors import InputError, RunError

_EXTRAS = dict.fromkeys(("transformers", "tokenizers", "tqdm", "tensorboard", "numpy", "jinja2"), "train")
_EXTRAS |= {"datasets": "datasets", "pyarrow": "datasets", "peft": "lora", "wandb": "wandb"}


def reported(work: Callable[[], dict[str, Any]], as_json: bool) -> int:
    """Runs `work`, prints its summary or its error, and returns the exit status."""
    try:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            summary = work()
    except (InputError, PlanError, RunError) as error:
        return failed(error, as_json)
    if as_json and is_first_rank():
        print(json.dumps(summary, indent=2), flush=True)
    return 0


def failed(error: Exception, as_json: bool) -> int:
    """Prints the error, and returns its exit status."""
    print(f"error: {error}", file=sys.stderr, flush=True)
    # The attempt that torchrun makes next prints a document of its own.
    if as_json and is_first_rank() and not _has_restarts_left():
        print(json.dumps({"error": str(error)}, indent=2), flush=True)
    return 1 if isinstance(error, RunError) else 2


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings if is_first_rank() else ():
        print(f"warning: {warning}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def needing_an_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(error.name or "")):
            raise
        raise InputError(
            f"This run needs {error.name}. Install torch-5d with its extra, [{extra}]."
        ) from None


def check_ranks(flag: str, count: int | None) -> None:
    if count is not None and count < 1:
        raise InputError(f"{flag} must be at least 1, not {count}.")


def hide_gpus(device: str | None) -> None:
    """For a CPU run, before torch is imported, so that its ranks can be forked and take no GPU's memory."""
    if device == "cpu" and "torch" not in sys.modules:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def is_joined() -> bool:
    """Whether a launcher has started this process as a rank."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_rank() -> bool:
    return not is_joined() or os.environ["RANK"] == "0"


def world(nproc: int | None) -> tuple[int, int]:
    """The number of ranks, and of those on this machine."""
    if is_joined():
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if nproc not in (None, local):
            raise InputError(
                f"torchrun has started {local} ranks here, not --nproc {nproc}. Leave --nproc out."
            )
        return int(os.environ["WORLD_SIZE"]), local
    check_ranks("--nproc", nproc)
    return nproc or 1, nproc or 1


def _has_restarts_left() -> bool:
    used, allowed = (int(os.environ.get(f"TORCHELASTIC_{x}", 0)) for x in ("RESTART_COUNT", "MAX_RESTARTS"))
    return used < allowed


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor too, since native libraries and other ranks print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
