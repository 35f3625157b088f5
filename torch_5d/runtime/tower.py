"""The vision tower, on the first stage.

The ranks that share a microbatch (cp x tp) would all encode the same images. Instead each encodes some,
and one all-to-all takes every feature to the rank that holds its token. Ranks of other data meet only in
ZeRO's gathers and reductions of the first segment, which happen with or without images.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torch_5d.core import graphs, host, mesh
from torch_5d.core.comm import collectives
from torch_5d.core.comm.autograd_collectives import AutogradCollective
from torch_5d.core.mesh import Axes, Axis
from torch_5d.core.patch import patched
from torch_5d.models.vision.media import Media
from torch_5d.models.vision.spec import Vision, arguments
from torch_5d.runtime.images import NONE
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.zero.weight import Weight


class Features(NamedTuple):
    """Those of this rank's own tokens."""

    media: Media
    values: Tensor  # [tokens, (1 + levels) x width]
    row: Tensor
    place: Tensor  # among the own tokens


class Tower:
    def __init__(
        self, vision: Vision, entry: list[Weight], embedding: nn.Embedding, axes: Axes, recompute: bool
    ) -> None:
        """All ranks make it together. `entry` has the weights before the blocks."""
        self.vision, self.entry, self.embedding, self.recompute = vision, entry, embedding, recompute
        self.weights = [weight for weight in entry if vision.tower.issuperset(weight.names)]
        self.axes, self.group = axes, axes.along("images", "cp", "tp")
        self.peers = [(cp, tp) for cp in range(axes.cp.size) for tp in range(axes.tp.size)]
        if _stride(axes.tp) > _stride(axes.cp):  # A group's ranks are sorted.
            self.peers.sort(key=lambda peer: peer[::-1])

    def encode(self, micro: Microbatch, fail: Callable[[Exception], None]) -> list[Features]:
        images = micro.rows.images
        each = zip(images.media, images.features.unbind(2), strict=True) if images else ()
        return [self._features(media, x, micro, fail) for media, x in each if (x != NONE).any()]

    def _features(
        self, media: Media, numbers: Tensor, micro: Microbatch, fail: Callable[[Exception], None]
    ) -> Features:
        images, me = media.images_of(numbers[numbers != NONE]).unique().tolist(), self.group.rank
        owners, shifts = deal(media, images, self.group.size)
        wanted = [self._numbers_of(peer, numbers, micro) for peer in self.peers]
        sent = [x[owners[media.images_of(x)] == me] for x in (x[x != NONE] for x in wanted)]
        row, place = (wanted[me] != NONE).nonzero().unbind(1)
        senders, order = owners[media.images_of(wanted[me][row, place])].sort(stable=True)

        values = self._run(media, [i for i in images if owners[i] == me], fail)
        index = torch.cat(sent)
        values = values.index_select(0, host.send(index + shifts[media.images_of(index)], values.device))
        if self.group.size > 1:
            # A rank with no image must join the backward pass's all-to-all too.
            if torch.is_grad_enabled() and any(w.trainable and not w.lookup for w in self.entry):
                values.requires_grad_()
            else:
                values = values.detach()
            sizes = [len(x) for x in sent], senders.bincount(minlength=self.group.size).tolist()
            there, back = (partial(self._exchange, *pair) for pair in (sizes, sizes[::-1]))
            values = AutogradCollective(there, back)(values)
        return Features(media, values, row[order], place[order])

    def _exchange(self, sent: list[int], received: list[int], x: Tensor) -> Tensor:
        result, pending = collectives.all_to_all(x, sent, received, self.group.group)
        pending.wait()
        return result

    def _numbers_of(self, peer: tuple[int, int], numbers: Tensor, micro: Microbatch) -> Tensor:
        """[rows, length] -> [rows, that rank's own tokens]"""
        places, own = micro.tokens.layout.positions(peer[0]), micro.own.stop - micro.own.start
        places = places.split(own)[peer[1] if own < len(places) else 0]
        length = numbers.size(1)
        return numbers[:, places.clamp(max=length - 1)].masked_fill(places >= length, NONE)

    def _run(self, media: Media, images: list[int], fail: Callable[[Exception], None]) -> Tensor:
        """The images' features in order. After a fault zeros, since the other ranks wait for them."""
        modality, device = media.modality, self.axes.device
        dtype, counts = self.embedding.weight.dtype, [media.count(i) for i in images]
        try:
            if images:
                inputs = media.select(images, arguments(modality.encode))
                encode = partial(self._encode, media, inputs, counts)
                # Tensor ranks may share a random stream, and must leave it alike.
                with torch.random.fork_rng([] if device.type == "cpu" else [device]):
                    if self.recompute and torch.is_grad_enabled():
                        # From its argument `checkpoint` learns which device's random state to keep.
                        return checkpoint(
                            lambda _: encode(), torch.empty(0, device=device), use_reentrant=False
                        )
                    return encode()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Each tower refuses a wrong shape in its own way.
            fault = ValueError(
                f"The model cannot encode the batch's {modality.name}s ({type(error).__name__}: {error}). "
                "Pass what its processor returns, and do not truncate the rows."
            )
            fault.__cause__ = error
            fail(fault)
        return torch.zeros(sum(counts), (1 + modality.levels) * modality.width, dtype=dtype, device=device)

    def _encode(self, media: Media, inputs: dict[str, Any], counts: list[int]) -> Tensor:
        modality, dtype = media.modality, self.embedding.weight.dtype

        def sent(x: Tensor) -> Tensor:
            x = host.send(x, self.axes.device)
            return x.to(dtype) if x.is_floating_point() and x.ndim > 1 else x

        def refuse(*_: Any) -> None:
            raise RuntimeError("its tower looks tokens up in the embedding, which the layout may have cut")

        with patched([(vars(self.embedding), "forward", refuse)]):
            given = {key: sent(x) if isinstance(x, Tensor) else x for key, x in inputs.items()}
            output = modality.encode(**given, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        levels = [[x.reshape(-1, x.size(-1)) for x in level] for level in levels]
        found = [len(x) for x in levels[0]]
        if sum(found) != sum(counts) or (len(found) == len(counts) and found != counts):
            raise ValueError(f"they have {found} features, but input_ids has {counts} placeholders for them")
        features = torch.cat([torch.cat(level) for level in levels], 1).to(dtype)
        if features.size(1) != (1 + modality.levels) * modality.width:
            raise ValueError(f"{len(levels)} features of a token have {features.size(1)} numbers in all")
        return features

    def inputs(self, found: Sequence[Features], ids: Tensor, columns: Tensor) -> dict[str, Any]:
        """For a forward on `ids`, with the own tokens in these `columns`. Others' features are zeros."""
        outputs = {}
        for media, values, row, place in found:
            if (placeholders := ids == media.modality.token).any():
                slots = (placeholders.flatten().cumsum(0) - 1).view_as(ids)[row, columns[place]]
                table = values.new_zeros(int(placeholders.sum()), values.size(1))
                table = table.index_copy(0, host.send(slots, values.device), values)
                outputs[media.modality.name] = media.modality.encoded(table)
        return {"mm_encoder_outputs": outputs} if outputs else {}

    def carried(self, found: list[Features], carried: list[Tensor], reached: set[Tensor]) -> list[Tensor]:
        """`carried`, and then the deep-stack features. Notes the weights that they have `reached`."""
        hidden, levels = carried[0], []
        for features in found:
            if not len(features.values):  # Nothing else would lead the backward pass to its all-to-all.
                hidden = hidden + features.values.sum().to(hidden.dtype)
        for _, level in sorted(self.vision.deep.items()):
            added = torch.zeros_like(hidden)
            for media, values, *places in found:
                index = tuple(host.send(x, hidden.device) for x in places)
                added.index_put_(index, values.split(media.modality.width, 1)[1 + level].to(hidden.dtype))
            levels.append(added)
        if found:
            reached.update(graphs.leaves(hidden, hidden.new_empty(0)))
        return [hidden, *carried[1:], *levels]

    def mark_used(self, reached: Collection[Tensor] | None) -> None:
        """Only weights that some rank has `reached` get a gradient. With zeros the others would decay.

        All ranks call it together, with None if none had images.
        """
        counts = [0] * len(self.weights)
        if reached is not None:
            ids = set(map(id, reached))
            own = torch.tensor([int(id(w.unsharded) in ids) for w in self.weights], device="cpu")
            counts = collectives.all_reduce(host.send(own, self.axes.device), mesh.world()).tolist()
        for weight, count in zip(self.weights, counts, strict=True):
            weight.used = count > 0


def deal(media: Media, images: list[int], ranks: int) -> tuple[Tensor, Tensor]:
    """Each image's rank, largest first to the least busy, and where its features lie in that rank's output.

    The second is added to a feature's number in the batch.
    """
    owners, shifts, loads = [NONE] * len(media), [0] * len(media), [0] * ranks
    for image in sorted(images, key=media.count, reverse=True):
        owners[image] = loads.index(min(loads))
        loads[owners[image]] += media.count(image)
    ends = [0] * ranks
    for image in images:
        shifts[image] = ends[owners[image]] - media.tokens[image]
        ends[owners[image]] += media.count(image)
    return torch.tensor(owners, device="cpu"), torch.tensor(shifts, device="cpu")


def _stride(axis: Axis) -> int:
    ranks = dist.get_process_group_ranks(axis.group)
    return ranks[1] - ranks[0] if axis.size > 1 else 0
