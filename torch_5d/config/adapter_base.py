"""The weights under a LoRA checkpoint, which holds only their name and their fingerprint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_5d.config.repository import Repository
from torch_5d.config.source import fingerprint
from torch_5d.core.errors import PlanError


def opened(
    base: Mapping[str, str], checkpoint: object, given: Repository | None = None, store: Any = None
) -> Repository:
    """`given`, else the one that the checkpoint names, with its weights fetched."""
    try:
        found = given or Repository.open(base["name"], store)
        found.weight_files()
    except PlanError as error:
        raise PlanError(
            f"{checkpoint} holds only an adapter, for the weights of {base['name']}. {error} Put them back, "
            "or name their new place (model.hf_assets_path in a recipe, --base in an export)."
        ) from None
    return found


def mismatch(base: Mapping[str, str], checkpoint: object, files: Sequence[Path]) -> str | None:
    """What to say if `files` are not the weights that the adapter was trained on."""
    if files and fingerprint(list(files)) == base["weights"]:
        return None
    found = f"those in {files[0].parent} differ" if files else "this model was not loaded from files"
    return (
        f"{checkpoint} holds only an adapter, for the weights of {base['name']} as they were then, and "
        f"{found}. Load the model from those weights (--base in an export)."
    )


def verified(base: Mapping[str, str], checkpoint: object, place: str | None) -> Repository:
    """The weights in `place`, else those that the checkpoint names, if they are its adapter's."""
    found = opened(base, checkpoint, Repository.open(place) if place else None)
    if problem := mismatch(base, checkpoint, [found.folder / name for name in found.weight_files()]):
        raise PlanError(problem)
    return found


def settings(base: Repository) -> dict[str, str | None]:
    """Those by which PEFT finds it."""
    if base.listing:
        return {"base_model_name_or_path": base.name.partition("@")[0], "revision": base.listing.commit}
    return {"base_model_name_or_path": str(base.folder), "revision": None}
