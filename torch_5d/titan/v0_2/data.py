"""Local data under `torch-5d train`, where `dataset_path` wins over `dataset`. torchtitan tokenises it."""

import os
from operator import itemgetter
from typing import Any

from datasets import Dataset, load_dataset
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS

from torch_5d.recipe.errors import InputError
from torch_5d.recipe.values import chosen

_FOLDER, _FILE = "c4_test", "torch_5d_file"  # torchtitan's test set is any folder


def _load_file(path: str) -> Dataset:
    kind = "parquet" if path.lower().endswith(".parquet") else "json"
    return load_dataset(kind, data_files=path, split="train")


DATASETS[_FILE] = DatasetConfig(path="", loader=_load_file, sample_processor=itemgetter("text"))


def choose(name: str, section: Any) -> None:
    """Sets the data set of the recipe's section `name` to one that can read its path."""
    section.dataset = chosen(f"{name}.dataset", section.dataset, {known: known for known in DATASETS})
    if not section.dataset.startswith("c4"):  # The user has registered it.
        return
    path = section.dataset_path = os.path.expanduser(section.dataset_path or DATASETS[section.dataset].path)
    if os.path.isfile(path):
        section.dataset = _FILE
    elif os.path.isdir(path) and not os.path.isdir(os.path.join(path, "en")):  # No copy of C4.
        section.dataset = _FOLDER
    elif section.dataset == _FOLDER and not os.path.isdir(path):
        raise InputError(f"There is no {path}. Set {name}.dataset_path to a file or folder of JSON Lines.")


def check(name: str, section: Any, readers: int) -> None:
    """Loads the data, which the trainer then finds in its cache. On too little, its loader would spin."""
    where = f"{name}.dataset_path = {section.dataset_path}"
    if section.dataset not in (_FOLDER, _FILE):
        return
    try:
        data = DATASETS[section.dataset].loader(section.dataset_path)
    except Exception as error:  # Each format has errors of its own.
        cause = str(error.__cause__ or error).partition("\n")[0] or "It has no documents."
        raise InputError(f"{where} cannot be read: {cause}") from None
    if "text" not in data.column_names:
        raise InputError(f"{where} has the fields {data.column_names}, and torchtitan reads one named text.")
    if len(data) < readers:
        raise InputError(f"{where} has {len(data)} documents. Each of {readers} data ranks needs one.")
