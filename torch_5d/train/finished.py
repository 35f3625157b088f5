"""A run with no step left hands out its last model, so the recipe must be the one that trained it."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch_5d.checkpoint.lineage import extra_item
from torch_5d.checkpoint.manifest import Manifest
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe

KEY = "trained_with"  # In a checkpoint's `extra`.
_DATA = "data"
_BEARS_ON_TRAINING = re.compile(
    r"optimizer\.(?!implementation).*|lr_scheduler\..*|debug\.seed"
    r"|training\.(global_batch_size|local_batch_size|seq_len|max_norm|dtype|mixed_precision_param)"
    r"|torch_5d\.(text_key|messages_key|dataset_split|token_dtype|shuffle|packing|z_loss|no_weight_decay"
    r"|freeze|mixture|image_processor|mtp_weight|lora\.lora_dropout|muon_momentum"
    r"|batch_warmup_.*|fp8|moments_dtype|routing_.*|balance_loss|bias_rate|config\..*(dropout|pdrop|_loss_coef))"
)


def trained_with(recipe: Recipe, config: dict[str, Any], data_checksum: int | None) -> dict[str, Any]:
    """As JSON values. `config` is the model's, flattened."""
    keys = {f"{section}.{name}": x for section, table in asdict(recipe).items() for name, x in table.items()}
    keys |= {f"torch_5d.config.{name}": value for name, value in config.items()}
    keys["torch_5d.no_weight_decay"] = sorted(recipe.torch_5d.no_weight_decay)
    keys["torch_5d.freeze"] = sorted(recipe.torch_5d.freeze)
    keys["torch_5d.lora.lora_dropout"] = (recipe.torch_5d.lora or {}).get("lora_dropout", 0)
    # Their places may change, as the checksum covers what they hold.
    keys["torch_5d.mixture"] = [
        {k: x for k, x in one.items() if k != "path"} for one in recipe.torch_5d.mixture
    ]
    if recipe.training.global_batch_size != -1:
        del keys["training.local_batch_size"]
    return {name: x for name, x in keys.items() if _BEARS_ON_TRAINING.fullmatch(name)} | {
        _DATA: data_checksum
    }


def check_trained_with(ours: dict[str, Any], checkpoint: Path) -> None:
    """What the checkpoint has no record of is not compared."""
    saved = extra_item(Manifest.read(checkpoint), KEY) or {}
    changes = [
        "other data" if name == _DATA else f"{name} = {saved[name]!r}, not {value!r}"
        for name, value in ours.items()
        if saved.get(name, value) != value
    ]
    if changes:
        raise InputError(
            f"No step is left, and {checkpoint} was trained with {'; '.join(changes)}. To train this recipe, "
            "give it another job.dump_folder, or raise training.steps (or torch_5d.epochs) to go on. To "
            "validate or export the saved model as it is, add --checkpoint.load_only."
        )
