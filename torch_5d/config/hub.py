"""Asks the Hugging Face hub about a model once for a whole job, and fetches each file once a machine."""

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from torch_5d.core.errors import PlanError

MAX_SIDE_BYTES = 2**27  # of a file that is not weights
_DOWNLOADS = 8  # at a time
_ASKED: Counter[str] = Counter()


class Listing(NamedTuple):
    commit: str
    files: list[str]
    unreachable: str = ""  # Why the hub did not answer. The files are then those in this machine's cache.


def snapshot(name: str, commit: str) -> Path:
    return _cache(name) / "snapshots" / commit


def resolve(name: str, revision: str, store: Any = None, attempt: str = "") -> Listing:
    """The commit that `revision` means. Of the ranks that share a `store`, only the first to come asks.

    An answer holds for the job, restarts included. A failure holds for this call of this `attempt`.
    """
    if store is None:
        return _ask(name, revision)
    key = f"torch_5d/hub/{name}@{revision}"
    _ASKED[key] += 1
    call = f"{key}/{attempt}/{_ASKED[key]}"
    if not store.check([key]):
        if store.add(f"{call}/claims", 1) == 1:
            fault = ""
            try:
                store.compare_set(key, "", json.dumps(_ask(name, revision)))
            except Exception as error:  # The others must not be left waiting.
                fault = str(error) or repr(error)
            store.set(call, json.dumps(fault))
        if fault := json.loads(store.get(call)):
            raise PlanError(fault)
    listing = Listing(*json.loads(store.get(key)))
    if not listing.unreachable:
        _remember(name, revision, listing.commit)
    return listing


def cached(name: str, revision: str, unreachable: str = "") -> Listing | None:
    """What this machine's cache has of the model, with no request."""
    ref = _cache(name) / "refs" / revision
    folder = snapshot(name, ref.read_text().strip() if ref.is_file() else revision)
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return Listing(folder.name, files, unreachable) if files else None


def cached_commits(name: str) -> list[Listing]:
    """Each that this machine's cache has files of, with that of the main branch first."""
    revisions = ["main", *sorted(path.name for path in (_cache(name) / "snapshots").glob("*"))]
    return list({x.commit: x for revision in revisions if (x := cached(name, revision))}.values())


def fetch(name: str, commit: str, files: Sequence[str]) -> None:
    """Ranks that share a cache take turns, so all but the first find the files there and ask nothing."""
    from filelock import FileLock
    from huggingface_hub import hf_hub_download

    def absent() -> list[str]:
        return [file for file in files if not (snapshot(name, commit) / file).is_file()]

    if not absent():
        return
    try:
        (locks := _cache(name).parent / ".locks" / _cache(name).name).mkdir(parents=True, exist_ok=True)
        with FileLock(locks / "torch-5d.lock"), ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(lambda file: hf_hub_download(name, file, revision=commit), absent()))
    except Exception as error:  # The hub's and its HTTP client's errors have no common base.
        raise PlanError(f"{name} cannot be downloaded: {_cause(name, error)}") from error


def _ask(name: str, revision: str) -> Listing:
    from huggingface_hub import model_info

    try:
        info = model_info(
            name, revision=None if revision == "main" else revision, timeout=30, files_metadata=True
        )
    except Exception as error:
        if found := cached(name, revision, _cause(name, error)):
            return found
        raise PlanError(
            f"There is no folder {name}, and no such model can be had: {_cause(name, error)}"
        ) from error
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    usable = [
        x for x, size in sizes.items() if size <= MAX_SIDE_BYTES or x.endswith((".safetensors", ".bin"))
    ]
    listing = Listing(str(info.sha), sorted(usable))
    # The hub lists a gated model's files to anyone, and refuses only their download.
    fetch(name, listing.commit, [file for file in listing.files if file == "config.json"])
    _remember(name, revision, listing.commit)
    return listing


def _cache(name: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))


def _remember(name: str, revision: str, commit: str) -> None:
    """A download by commit does not note its branch, by which the cache is read offline."""
    ref = _cache(name) / "refs" / revision
    with contextlib.suppress(OSError):  # A cache may be read-only.
        if revision != commit and not (ref.is_file() and ref.read_text() == commit):
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)


def _cause(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and the cache lacks it. Unset that, or name a folder."
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept the terms on the hub's page of {name}, and log in or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such revision of it. Name a branch, tag or commit after the @."
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"the hub has none of that name for you ({status}). Check the name, and log in if it is private."
        )
    if status == 429:
        return "the hub limits your requests (429). Wait five minutes, and log in or set HF_TOKEN."
    first_line = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"the cache cannot be written ({first_line}). Make room, or set HF_HUB_CACHE."
    return f"the hub did not answer ({first_line}). Check the connection, or name a folder."
