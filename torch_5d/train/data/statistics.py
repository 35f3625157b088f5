"""What a stream has done with its records, for the run to report."""

from dataclasses import dataclass

from torch_5d.train.data.feed import Item, Kind


@dataclass
class DataStatistics:
    """Since the start of the run, over all epochs."""

    records: int = 0
    cut: int = 0  # Records that lost their end.
    cut_tokens: int = 0
    left_out: int = 0  # Records of which no counted token fits in a row.
    empty: int = 0
    shortened: int = 0  # Conversations from whose earlier turns the chat template left out reasoning.

    def count(self, item: Item, row: int) -> list[str]:
        """Returns a note for the first record of each sort."""
        notes = []
        self.records += bool(item.kind & Kind.CLOSED or not item.length)
        if item.lost and item.length:
            self.cut, self.cut_tokens = self.cut + 1, self.cut_tokens + item.lost
            fate = f"has {item.length + item.lost:,} tokens, and keeps its first {row:,} (seq_len)"
            notes += [fate] * (self.cut == 1)
        elif item.lost:
            self.left_out += 1
            fate = f"is left out: none of its first {min(row, item.lost):,} tokens counts (seq_len = {row:,})"
            if item.kind & Kind.IMAGES:
                fate = f"is left out: it has {item.lost:,} tokens with its images, and seq_len is {row:,}"
            notes += [fate] * (self.left_out == 1)
        elif not item.length:
            self.empty += 1
        if item.kind & Kind.SHORTENED:
            self.shortened += 1
            fate = "has reasoning in an earlier turn, which the chat template leaves out"
            notes += [fate] * (self.shortened == 1)
        return [f"{item.record.where()} {note}. Others like it are counted." for note in notes]

    def __str__(self) -> str:
        parts = {
            f"cut to seq_len, by {self.cut_tokens:,} tokens in all": self.cut,
            "left out, with no counted token within seq_len": self.left_out,
            "empty": self.empty,
            "without the reasoning of earlier turns": self.shortened,
        }
        return "; ".join([f"{self.records:,} records", *(f"{n:,} {what}" for what, n in parts.items() if n)])
