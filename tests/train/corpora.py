"""Small corpora, and ways to look at them."""

from torch_5d.recipe.keys import Torch5D
from torch_5d.train.data import Data, order
from torch_5d.train.data.corpus import open_corpus
from torch_5d.train.data.encoder import Encoder
from torch_5d.train.data.sources import held
from torch_5d.train.data.tokenizer import byte_level

BYTES = byte_level()


class Documents(list):
    unordered = streamed = False
    names = ("here",)

    def shards(self, piece):
        return [self._read]

    def _read(self, mark):
        return ((held(self[i], "here"), (i + 1, 0)) for i in range(mark[0], len(self)))


def packed(source, length, repeat=False, vocab_size=257, seed=None, tokenizer=BYTES, packing=None, **keys):
    encoder = Encoder(tokenizer, vocab_size, Torch5D(**keys), tokenizer.end)
    return Data("training", source, encoder, length, repeat, seed, packing)


def files(path, vocab_size=257, **keys):
    return open_corpus("training", "", str(path), Torch5D(**keys), vocab_size)


def records_of(source):
    found = order.records(source.shards(None), order.Place(), seed=None, unordered=False, repeat=False)
    return (record for record, _ in found)


def texts(source):
    encoder = packed(source, 2).encoder
    return [text for record in records_of(source) if (text := BYTES.decode(encoder(record).ids.tolist()))]
