"""What one rank saves, and how all ranks' reports of that become the manifest."""

import hashlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from torch_5d.checkpoint import optimizers, origin, rng_state, values
from torch_5d.checkpoint.local_state import LocalState
from torch_5d.checkpoint.manifest import Manifest, tile_key
from torch_5d.weights import carried, safetensors_io
from torch_5d.weights.boxes import extent
from torch_5d.weights.errors import CheckpointError
from torch_5d.weights.tiled import Tiled, as_tensor


class Contents:
    """Only `tensors` still refers to what training changes. `only` names the model's tensors to keep."""

    def __init__(
        self, own: LocalState, optimizer: Any, extra: Any, rank: int, only: Collection[str] | None = None
    ) -> None:
        held = [x for x in own.held if only is None or x.name in only]
        self.tensors = {f"model.{x.name}": x.tiled(x.tensor) for x in held if x.tensor is not None}
        self._optimizer = None if optimizer is None else optimizers.describe(optimizer, own, self.tensors)
        self._extra = values.encode(extra, "extra", loose := dict[str, Tensor]())
        self.extra_mark = _mark(self._extra, [loose[key] for key in sorted(loose)])
        self.tensors |= {key: Tiled.whole(x, rank == 0) for key, x in loose.items()}
        carries = carried.of(own.module)
        self.tensors |= carries.unused_tensors() if only is None else {}
        self._listed = sorted(self.tensors)
        self.tensors |= carries.file_tensors() if rank == 0 else {}

        states = rng_state.states(own.device)
        self.tensors |= {f"random.{k}": Tiled.whole(as_tensor(x), True) for k, x in states.items()}
        self._own = {"stage": own.stage, "data_rank": own.data_rank, "random": rng_state.marks(states)}
        self._leads, parallel = own.leads, own.parallel
        self._dropout = parallel and {"seed": parallel.seed, "calls": parallel.calls}
        self._parameters = {x.name: x.names[1:] for x in held if x.is_parameter}
        self._buffers = {x.name: x.names[1:] for x in held if not x.is_parameter}
        self._origin = origin.describe(own) if rank == 0 else {}

    def write(self, path: Path) -> dict[str, Any]:
        """Returns a report that is small, since rank 0 gets all: only one rank lists a stage's tensors."""
        held = ((key, *tile) for key, tensor in self.tensors.items() for tile in tensor.tiles)
        tiles = {tile_key(key, (side.start for side in box)): values for key, box, values in held}
        file = safetensors_io.write_shard(path, tiles)
        listed = [self.tensors[key] for key in self._listed]
        forms = [[safetensors_io.DTYPE_NAMES[x.dtype], x.shape] for x in listed]
        stage = {"tensors": dict(zip(self._listed, forms, strict=True)), "optimizer": self._optimizer}
        alike = defaultdict(list)
        for number, x in enumerate(listed):
            if x.tiles:
                alike[tuple((*(s.start for s in box), *extent(box)) for box, _ in x.tiles)].append(number)
        report = {"file": file, "tiles": list(alike.items()), "mark": _mark(stage, [])}
        return self._own | report | (stage if self._leads else {})

    def manifest(self, save_id: str, reports: Sequence[dict[str, Any]]) -> Manifest:
        leaders = {report["stage"]: report for report in reports if "tensors" in report}
        keys = {stage: list(leader["tensors"]) for stage, leader in leaders.items()}
        tiles: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        for rank, report in enumerate(reports):
            if report["mark"] != (leader := leaders[report["stage"]])["mark"]:
                raise CheckpointError(
                    f"Ranks {reports.index(leader)} and {rank} share a pipeline stage, but their optimizers "
                    "differ in settings or state. Build and step them alike."
                )
            for boxes, numbers in report["tiles"]:
                placed = [(rank, *box) for box in boxes]
                for number in numbers:
                    tiles[keys[report["stage"]][number]] += placed
        # Layers lie alike, and moments lie as their weights, so a few tilings serve all tensors.
        tilings, tensors = dict[tuple[Any, ...], int](), {}
        for key, (dtype, shape) in (item for one in leaders.values() for item in one["tensors"].items()):
            number = tilings.setdefault(tuple(tiles[key]), len(tilings))
            covered = sum(math.prod(tile[1 + len(shape) :]) for tile in tiles[key])
            assert covered == math.prod(shape), f"the ranks' tiles do not cover {key} once"
            tensors[key] = {"dtype": dtype, "shape": shape, "tiling": number}
        stages = [leaders[stage]["optimizer"] for stage in sorted(leaders) if leaders[stage]["optimizer"]]
        return Manifest(
            id=save_id,
            time=time.time(),
            block=safetensors_io.BLOCK,
            files=[report["file"] for report in reports],
            tilings=[[list(tile) for tile in tiling] for tiling in tilings],
            tensors=tensors,
            parameters=self._parameters,
            buffers=self._buffers,
            optimizer=optimizers.merge(stages) if stages else None,
            random={
                "dropout": self._dropout,
                "data_ranks": [report["data_rank"] for report in reports],
                "alike": rng_state.alike([report["random"] for report in reports]),
            },
            extra=self._extra,
            origin=self._origin,
        )


def _mark(value: Any, tensors: Sequence[Tensor]) -> int:
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode())
    for x in tensors:
        digest.update(f"{x.dtype}{list(x.shape)}".encode())
        digest.update(safetensors_io.raw(x))
    return int.from_bytes(digest.digest()[:7])
