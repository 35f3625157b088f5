"""From a recipe's data sets to batches: files, records, tokens, rows."""

from torch_5d.train.data.feed import Readers
from torch_5d.train.data.prepare import open_data, prompt_ids
from torch_5d.train.data.rows import Batch, Rows
from torch_5d.train.data.stream import Data, DataChanged, Stream

__all__ = ["Batch", "Data", "DataChanged", "Readers", "Rows", "Stream", "open_data", "prompt_ids"]
