"""What is planned for: a model or a recipe, read without torch or transformers wherever that can be done."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_5d.config import quantisation
from torch_5d.config.limits import check_sizes
from torch_5d.config.repository import is_local
from torch_5d.core.errors import PlanError
from torch_5d.planner import families
from torch_5d.planner.shape import ModelShape
from torch_5d.recipe import described, subject, unhonoured
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.reader import read_recipe


@dataclass(frozen=True)
class PlanSubject:
    shape: ModelShape
    values: Mapping[str, Any]  # as in config.json
    source: str = ""  # the model's folder, file or hub name
    recipe: Recipe | None = None
    unhonoured: Mapping[str, Any] = field(default_factory=dict)  # torchtitan's other keys in the recipe
    gpu: str = ""  # the hardware's name or file, if one was given

    @property
    def warnings(self) -> list[str]:
        found = unhonoured.warnings(self.unhonoured)
        if (family := self.values.get("model_type")) not in families.FAMILIES:
            found.append(
                f"The planner has no formulas for {family}. Its parameters are counted, and its activations "
                "and FLOPs are those of usual blocks with as many. torch-5d dry-run measures the memory."
            )
        if self.recipe and self.recipe.compile.enable and "model" in self.recipe.compile.components:
            found.append("Memory is that of blocks that are not compiled. Compiled ones usually keep less.")
        return found


def read(model: Any, overrides: Mapping[str, str]) -> PlanSubject:
    """`model` is a MODEL or RECIPE argument, a config's values, or a transformers config or model."""
    try:
        return _read(model, overrides)
    except InputError as error:
        raise PlanError(str(error)) from None
    except ModuleNotFoundError as error:
        raise PlanError(f"Reading this model needs {error.name}. Install torch-5d[transformers].") from None


def _read(model: Any, overrides: Mapping[str, str]) -> PlanSubject:
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    if source and subject.is_recipe(source):
        recipe, left = read_recipe(source, overrides)
        values = _of_recipe(recipe)
        return PlanSubject(
            _tuned(_shape(values, source), recipe, values), values, recipe=recipe, unhonoured=left
        )
    if overrides:
        raise PlanError(f"--{next(iter(overrides))} overrides a key of a recipe, and this is a model.")
    config = getattr(model, "config", model)
    given = (
        subject.model_values(source) if source else config.to_dict() if hasattr(config, "to_dict") else config
    )
    if not isinstance(given, Mapping) or not isinstance(given.get("model_type"), str):
        raise PlanError(
            f"Cannot plan for {model!r:.80}. Pass a hub name, a folder, a config.json, a recipe, "
            "a transformers config, or a dict with a model_type."
        )
    return PlanSubject(_shape(given, source or str(given["model_type"])), given, source)


def _of_recipe(recipe: Recipe) -> Mapping[str, Any]:
    values, typed = described.config_values(recipe), recipe.torch_5d.config
    start = described.weights_name(recipe)
    # Other weights' config counts, and must agree with any other. A run has a copy of one that may be gone.
    if (start and start != recipe.model.hf_assets_path) or described.stored_sources(recipe).is_dir():
        values = None
    elif values is None and is_local(assets := recipe.model.hf_assets_path):
        values = subject.model_values(assets) | typed
    if values is not None and typed and values.get("model_type") not in families.FAMILIES:
        values = None  # Its keys may belong to the config of a part.
    # Only transformers knows all of a family's keys. It is asked if one looks like a misspelt size.
    misspelt = any(
        key not in families.KEYS and difflib.get_close_matches(key, families.KEYS, 1, 0.8) for key in typed
    )
    if values is not None and not misspelt:
        return values
    from torch_5d.recipe.architecture import config_of

    return config_of(recipe, download=False).to_dict()


def _tuned(shape: ModelShape, recipe: Recipe, values: Mapping[str, Any]) -> ModelShape:
    if recipe.torch_5d.mtp_weight:
        shape = dataclasses.replace(
            shape, predictions=families.predictions(values.get("text_config") or values)
        )
    if recipe.torch_5d.lora is None and not recipe.torch_5d.freeze:
        return shape
    from torch_5d.planner.tuning import tuned
    from torch_5d.recipe import architecture, trainable

    return tuned(shape, trainable.empty_model(recipe, architecture.config_of(recipe, download=False)))


def _shape(values: Mapping[str, Any], name: str) -> ModelShape:
    quantisation.check(values, name or "The model")
    values = quantisation.unmarked(values)
    if values.get("model_type") in families.FAMILIES:
        return families.shape_of(values, name)
    check_sizes(values)
    from torch_5d.planner import meta

    return meta.shape_of(values, name)
