"""Ranks follow one stream, over the collectives that a run gives it."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import datasets
import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist

from tests.ranks import RanksTest
from tests.train.corpora import Documents, packed
from torch_5d.recipe.errors import InputError, Interruption, RecordError
from torch_5d.recipe.keys import Torch5D
from torch_5d.train import consensus
from torch_5d.train.data import Readers, Stream
from torch_5d.train.data.corpus import open_corpus
from torch_5d.train.data.sources import lines, tables

ROWS = [{"text": f"{i:07}" * (9 if i == 5 else 1)} for i in range(40)]


class StreamTest(RanksTest):
    @contextlib.contextmanager
    def streamed(self, rows, **keys):
        """A data set that only rank 0 can reach, so that any other that tried would fail."""
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(datasets.config, "HF_DATASETS_CACHE", Path(folder, "cache")),
            mock.patch.object(consensus, "watched", lambda *_: contextlib.nullcontext()),
            mock.patch.object(lines, "PIECE", 8),
        ):
            (hub := Path(folder, "hub")).mkdir()
            if dist.get_rank() == 0:
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), hub / "train.parquet", 4)
            peers = consensus.Consensus(None, torch.device("cpu"))
            readers = Readers(dist.get_rank(), dist.get_world_size(), peers.total, peers.share)
            with peers.sharing_errors():
                yield packed(open_corpus("training", str(hub), "", Torch5D(), 257), 8, **keys), readers

    def test_one_rank_streams_the_rows_of_one_process_for_all(self):
        for seed in (None, 0):
            alone, state = Stream(packed(Documents(ROWS), 8, repeat=True, seed=seed)), None
            with self.streamed(ROWS, repeat=True, seed=seed) as (data, readers):
                for rows in (7, 1, 50):  # Into the long record, with no row for one rank, and into epoch 2.
                    stream = Stream(data, readers, state)
                    mine, state = stream.take(rows, readers.rank, readers.size), stream.state()
                    torch.testing.assert_close(mine, alone.take(rows, readers.rank, readers.size))
                    assert state == alone.state()

    def test_all_ranks_meet_a_bad_row(self):
        rows = [{"input_ids": [1] * 8}] * 9 + [{"input_ids": [999]}]
        with (
            self.assertRaisesRegex(RecordError, "row 10: token id 999"),
            self.streamed(rows) as (data, readers),
        ):
            Stream(data, readers).take(12, readers.rank, readers.size)

    def test_all_ranks_hear_why_the_first_cannot_read(self):
        for fault, kind in ((ConnectionError, Interruption), (ValueError, InputError)):
            with (
                self.assertRaisesRegex(kind, "cannot be read after row 0: lost"),
                mock.patch.object(tables, "_groups", side_effect=fault("lost")),
                self.streamed(ROWS) as (data, readers),
            ):
                Stream(data, readers).take(2, readers.rank, readers.size)
