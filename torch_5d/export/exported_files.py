"""Which files an export has, and where their tensors come from. No weight is read until it is written."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_5d.checkpoint import origin, reader
from torch_5d.config import quantisation
from torch_5d.config.repository import CONFIG, GENERATION, INDEX, SINGLE, TOKENIZER
from torch_5d.core.shard_spec import Box, corner
from torch_5d.expert.routing import BIAS
from torch_5d.export import configs
from torch_5d.export.configs import as_json
from torch_5d.export.source_layout import source_layout
from torch_5d.models.hf import mtp, saved_layout, tensor_names
from torch_5d.weights import carried
from torch_5d.weights.boxes import extent, replaced
from torch_5d.weights.errors import CheckpointError, some
from torch_5d.weights.safetensors_io import DTYPES, Form, nbytes
from torch_5d.weights.stored_tensor import StoredTensor


@dataclass
class Trained:
    """A model to export, in a checkpoint or in memory. `form` and `read` also know the `unused` tensors."""

    origin: dict[str, Any]
    first: dict[str, str]  # for every name, the first of those that it is tied to
    parameters: set[str]
    form: Callable[[str], Form]
    read: Callable[[str, Box], Tensor]
    unused: list[str]  # Each name starts with `carried.UNUSED`.
    files: Callable[[], dict[str, bytes]]
    classes: tuple[Any, Any] | None = None  # of the model and its config, where they are at hand
    device: torch.device | str = "cpu"  # of what `read` gives

    def whole(self, name: str) -> Tensor:
        return self.read(name, corner(self.form(name)[1]))


@dataclass
class Output:
    form: Form
    slabs: Callable[[], Iterator[Tensor]]


@dataclass
class Exported:
    """Files by name. Readers start from `SINGLE` if it is there, and else from the last of `texts`."""

    model: Trained
    dtype: torch.dtype | None
    shard_bytes: int
    force: bool
    weights: dict[str, dict[str, Output]] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    _skeleton: Any = None

    def __post_init__(self) -> None:
        self._source = self.model.origin.get("source", {})
        floats = (self._own_dtype(x) for x in self.model.first if x in self.model.parameters)
        self._main = self.dtype or next((dtype for dtype in floats if dtype.is_floating_point), torch.float32)
        # A recipe's dtype is that of its master weights, and says nothing of the model's.
        stored = None if "adapters" in self.model.origin else carried.main_dtype(self._source)
        self._stored_main = stored
        self._as_stored = bool(
            stored and not self.dtype and (self._source.get("from_recipe") or stored == self._main)
        )
        if "adapters" in self.model.origin:
            self._add_adapters()
        elif "config" in self.model.origin:
            self._add_shards(self._transformers())
        else:
            self._add_shards(self._unconverted(self.model.first))

    @property
    def side_files(self) -> dict[str, int]:
        """With their checksums. An adapter takes only the tokenizer."""
        # Whoever resized the model has another tokenizer, and only a recipe tells us which.
        tokenizer = not self._source.get("resized") or self._source.get("from_recipe")
        others = "adapters" not in self.model.origin
        found = self._source.get("files", {}).items()
        return {name: crc for name, crc in found if (tokenizer if TOKENIZER.fullmatch(name) else others)}

    def as_in_memory(self) -> dict[str, Output]:
        """Under the model's own names, and a tied weight under its first alone."""
        return self._unconverted(dict.fromkeys(self.model.first.values(), ""))

    def _refuse(self, loss: str) -> None:
        if not self.force:
            raise CheckpointError(
                f"The export would not be the model that was trained: {loss}. Force it (force=True, or "
                "--force) to export it even so."
            )

    def _settings(self, key: str) -> dict[str, Any]:
        if (settings := origin.decoded(self.model.origin[key])) is None:
            raise CheckpointError(
                f"The model's {key} held a value that JSON cannot. Remove it, and save again."
            )
        return settings

    def _add_adapters(self) -> None:
        adapters, first = self._settings("adapters"), self.model.first
        kept = {first.get(name) for adapter in adapters.values() for name in adapter["tensors"].values()}
        if None in kept:
            raise CheckpointError("PEFT computes this kind of adapter's tensors as it saves them. Use LoRA.")
        if lost := [name for name in self.model.origin["trained"] if name not in kept]:
            self._refuse(f"an adapter's files have no place for {some(lost)}. Name those in modules_to_save")
        for name, adapter in adapters.items():
            if not name.strip(".") or any(character in name for character in "/\\:"):
                raise CheckpointError(f"An adapter is called {name!r}, which is no folder's name. Rename it.")
            folder = "" if name == "default" else f"{name}/"
            outputs = {key: self._streamed(self._stored(ours)) for key, ours in adapter["tensors"].items()}
            self.weights[f"{folder}adapter_model.safetensors"] = outputs
            self.texts[f"{folder}adapter_config.json"] = as_json(adapter["config"])

    def _transformers(self) -> dict[str, Output]:
        model, settings, name = self.model, self._settings("config"), self.model.origin["class"]
        model_class, config_class = model.classes or saved_layout.classes(name, settings.get("model_type"))
        generation = self._settings("generation_config") if "generation_config" in model.origin else None
        changes = self._settings("generation_changes") if "generation_changes" in model.origin else {}
        if text := configs.generation_text(self._source, generation, changes):
            self.texts[GENERATION] = text
        dtype = str(self._main).removeprefix("torch.")
        settings = quantisation.unmarked(settings) | {"architectures": [name], "dtype": dtype}
        config_text = functools.partial(
            configs.config_text, self._source, dtype=None if self._as_stored else dtype
        )
        self._skeleton = model_class and saved_layout.skeleton(model_class, config_class, settings)
        if self._skeleton is None:
            warnings.warn(
                f"{name} cannot be built from its config here, so its tensors keep their names, and are not "
                "checked against what it loads.",
                stacklevel=1,
            )
            self.texts[CONFIG] = config_text(settings, as_json(settings))
            return self._unconverted(model.first) | self._unused()
        config = saved_layout.config_of(config_class, settings)
        names = self._names(config)
        if routing := model.origin.get("routing"):
            has_bias = any(name.endswith(BIAS) for name in self._skeleton.state_dict())
            if not saved_layout.limit_nodes(config, has_bias=has_bias, **routing):
                limit = f"Routing(nodes={routing['nodes']}, max_nodes={routing['reach']})"
                self._refuse(f"{name} cannot choose experts as {limit} did")
        self.texts[CONFIG] = config_text(config.to_dict(), config.to_json_string())
        outputs, left = self._under_the_sources_names(names)
        for group in saved_layout.conversion_groups(self._skeleton, left):
            outputs |= self._converted(group)
        outputs, copies = mtp.as_stored(self._skeleton, outputs)
        outputs |= {key: self._streamed(self._stored(name)) for key, name in copies.items()}
        return outputs | {key: x for key, x in self._unused().items() if key not in outputs}

    def _under_the_sources_names(self, names: list[str]) -> tuple[dict[str, Output], list[str]]:
        """Also gives those of `names` that the source did not have."""
        model, tensors = self.model, self._source.get("tensors", {})
        layout = source_layout(self._skeleton, tensors, {name: model.form(name)[1] for name in model.first})
        outputs = {
            key: self._streamed(x, self._stored_dtype(x, tensors[key][0])) for key, x in layout.items()
        }
        given = {piece.key for stored in layout.values() for piece in stored.pieces}
        ties = tensor_names.ties(self._skeleton)
        given |= {ties[name] for name in given & ties.keys() if name not in names}
        return outputs, [name for name in names if name not in given]

    def _stored_dtype(self, stored: StoredTensor, spelt: str) -> torch.dtype | None:
        """A buffer, such as a balancing bias, is narrowed only if that keeps its values."""
        if not self._as_stored:
            return None
        name, dtype = stored.pieces[0].key, DTYPES[spelt]
        if self.model.first[name] in self.model.parameters or dtype == self.model.form(name)[0]:
            return dtype
        values = self.model.whole(name)
        return dtype if torch.equal(values.to(dtype).to(values.dtype), values) else None

    def _unused(self) -> dict[str, Output]:
        outputs = {}
        for name in self.model.unused:
            dtype = self.model.form(name)[0]
            cast = self.dtype or dtype if dtype == self._stored_main and not name.endswith(BIAS) else dtype
            outputs[name.removeprefix(carried.UNUSED)] = self._streamed(self._stored(name), cast)
        return outputs

    def _names(self, config: Any) -> list[str]:
        """Those to write, given what transformers will look for."""
        model, expected, kind = self.model, self._skeleton.state_dict(), type(self._skeleton).__name__
        for name, tensor in expected.items():
            if (shape := model.form(name)[1] if name in model.first else None) != tuple(tensor.shape):
                has = "lacks it" if shape is None else f"has it as {list(shape)}"
                self._refuse(f"its config asks for {name} as {list(tensor.shape)}, and the model {has}")
        biased = any(name.endswith(BIAS) for name in expected)
        expected |= {x: None for x in model.first if mtp.is_ours(x) and (biased or not x.endswith(BIAS))}
        unknown = [name for name in model.first if name not in expected]
        if biases := [name for name in unknown if name.endswith(BIAS) and model.whole(name).any()]:
            self._refuse(f"{kind} has no place for the balancing biases ({some(biases)})")
        if others := [name for name in unknown if not name.endswith(BIAS)]:
            warnings.warn(f"{some(others)} will be in the export, but {kind} does not load it.", stacklevel=1)
        ties = tensor_names.ties(self._skeleton)
        if any(model.first.get(follower) != model.first.get(leader) for follower, leader in ties.items()):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            ties = {}
        names = [name for name in model.first if name not in ties and (name in expected or name in others)]
        return [name for name in names if saved_layout.is_saved(self._skeleton, name)]

    def _converted(self, group: list[str]) -> dict[str, Output]:
        try:
            pieces = saved_layout.revert(self._skeleton, {name: self._stored(name) for name in group})
            return {key: self._streamed(stored) for key, stored in pieces.items()}
        except (AttributeError, TypeError, NotImplementedError):  # It does more than cut, join and transpose.
            forms = {name: (self._dtype(name), self.model.form(name)[1]) for name in group}

        def compute(key: str) -> Iterator[Tensor]:
            tensors = {name: self.model.whole(name).to(dtype) for name, (dtype, _) in forms.items()}
            yield saved_layout.revert(self._skeleton, tensors)[key]

        likes = {
            name: torch.empty(shape, dtype=dtype, device="meta") for name, (dtype, shape) in forms.items()
        }
        results = saved_layout.revert(self._skeleton, likes)
        return {
            key: Output((x.dtype, x.shape), functools.partial(compute, key)) for key, x in results.items()
        }

    def _unconverted(self, names: Mapping[str, str]) -> dict[str, Output]:
        return {name: self._streamed(self._stored(name)) for name in names}

    def _own_dtype(self, name: str) -> torch.dtype:
        """What the model has it in, though its master weight may be wider."""
        own = self.model.origin.get("dtypes", {}).get(self.model.first[name])
        return DTYPES[own] if own else self.model.form(name)[0]

    def _dtype(self, name: str) -> torch.dtype:
        dtype = self._own_dtype(name)
        cast = self._stored_main if self._as_stored else self.dtype
        is_weight = self.model.first[name] in self.model.parameters and dtype.is_floating_point
        return cast or dtype if is_weight and not saved_layout.stays_in_fp32(self._skeleton, name) else dtype

    def _stored(self, name: str) -> StoredTensor:
        return StoredTensor.of("", name, "", self.model.form(name)[1])

    def _streamed(self, stored: StoredTensor, given: torch.dtype | None = None) -> Output:
        dtype = given or (self._dtype(stored.pieces[0].key) if stored.pieces else torch.float32)
        shape = stored.shape

        def slabs() -> Iterator[Tensor]:
            step = max(reader.SLAB // max(nbytes((dtype, shape[1:])), 1), 1)
            for start in range(0, shape[0] if shape else 1, step) if math.prod(shape) else ():
                box = replaced(corner(shape), 0, start, min(start + step, shape[0])) if shape else ()
                out = torch.empty(extent(box), dtype=dtype, device=self.model.device)
                stored.assemble(box, out, lambda piece, source: self.model.read(piece.key, source))
                yield out

        return Output((dtype, shape), slabs)

    def _add_shards(self, outputs: dict[str, Output]) -> None:
        shards, room = list[dict[str, Output]](), -1
        for key, output in outputs.items():
            if (size := nbytes(output.form)) > room:
                shards.append({})
                room = self.shard_bytes
            shards[-1][key], room = output, room - size
        if len(shards) <= 1:
            self.weights[SINGLE] = outputs
            return
        self.weights = {f"model-{i:05d}-of-{len(shards):05d}.safetensors": x for i, x in enumerate(shards, 1)}
        total = sum(nbytes(output.form) for output in outputs.values())
        places = {key: file for file, shard in self.weights.items() for key in shard}
        self.texts[INDEX] = as_json({"metadata": {"total_size": total}, "weight_map": places})
