"""From a recipe's data sets to batches: files, records, tokens, rows."""

from torch_5d.train.data.feed import Readers
from torch_5d.train.data.prepare import open_data, prompt_ids
from torch_5d.train.data.stream import Batch, Data, DataChanged, Stream

__all__ = ["Batch", "Data", "DataChanged", "Readers", "Stream", "open_data", "prompt_ids"]
