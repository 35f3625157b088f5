"""Results as a table, a summary and a chart."""

from statistics import geometric_mean, median
from xml.sax.saxutils import escape

from benchmarks.step import formulas, ours
from benchmarks.step.cases import Case
from benchmarks.timing import spread

_COLUMNS = (
    "model, layout, tokens, precision, link, fastest peer, tokens/s, speed-up (range), by the loss alone"
)
_COLUMNS += ", of the limit, MiB, leanest peer's, MiB sent, of the formula"
HEADER = f"| {' | '.join(_COLUMNS.split(', '))} |\n|{' --- |' * len(_COLUMNS.split(', '))}"


class Row:
    def __init__(self, result):
        self.case, times, first = Case(**result["case"]), result["seconds"], result["first"]
        own = times["ours"]
        self.peer = min(times.keys() - {"ours", "limit"}, key=lambda name: median(times[name]))
        self.ratios = [a / b for a, b in zip(times[self.peer], own, strict=True)]
        self.speed_up, self.rate = median(self.ratios), self.case.tokens / median(own)
        saved, theirs = (
            min(result["loss_alone"]["stock"]) - min(result["loss_alone"]["fused"]),
            median(times[self.peer]),
        )
        self.by_loss = theirs / (theirs - saved)
        shares = [
            ours.limit_share(self.case) * a / b for a, b in zip(times.get("limit", ()), own, strict=False)
        ]
        self.of_limit = median(shares) if shares else None
        self.memory, self.sent = first["ours"]["memory"], first["ours"]["sent"]
        self.leanest = min(x["memory"] for name, x in first.items() if name != "ours")
        self.of_formula = self.sent / formulas.bytes_sent(self.case)

    @property
    def label(self):
        case = self.case
        precision = case.precision + ", compiled" * case.compiled
        return [case.model, case.layout, f"{case.tokens:,}", precision, case.links[0]]

    def __str__(self):
        cells = [*self.label, self.peer, f"{self.rate:,.0f}", spread(self.ratios), f"{self.by_loss:.2f}x"]
        cells.append(f"{self.of_limit:.0%}" if self.of_limit else "")
        cells += [f"{x / 2**20:,.0f}" for x in (self.memory, self.leanest, self.sent)]
        return f"| {' | '.join(cells)} | {self.of_formula:.2f}x |"


def summary(rows):
    groups = {"all": rows}
    for name in ("loopback", "limited", "fp32", "bf16"):
        groups[name] = [row for row in rows if name in (row.case.links[0], row.case.precision)]
    lines = ["| cases | number | geometric mean | least | by the loss alone |", f"|{' --- |' * 5}"]
    for name, some in groups.items():
        if gains := [row.speed_up for row in some]:
            alone = geometric_mean(row.by_loss for row in some)
            lines.append(
                f"| {name} | {len(some)} | {geometric_mean(gains):.2f}x | {min(gains):.2f}x | {alone:.2f}x |"
            )
    return "\n".join(lines)


def chart(rows):
    """A bar for each case from 1x to its median, and a line over its range."""
    left, top, pitch, span = 290, 62, 19, 400
    low = min(0.9, *(min(row.ratios) for row in rows))
    high, bottom = max(1.5, *(max(row.ratios) for row in rows)), top + pitch * len(rows)

    def x(ratio):
        return round(left + span * (ratio - low) / (high - low), 1)

    def text(at, y, words, anchor="start"):
        return f'<text x="{at}" y="{y}" text-anchor="{anchor}" fill="#222">{escape(words)}</text>'

    colours = {"loopback": "#4c78a8", "limited": "#f2a65a"}
    parts = [text(12, 22, "Speed-up over the fastest peer, measured on 2 CPU ranks: median and range")]
    for i, (name, colour) in enumerate(colours.items()):
        parts += [f'<rect x="{left + 110 * i}" y="36" width="12" height="12" fill="{colour}"/>']
        parts += [text(left + 110 * i + 17, 46, f"{name} link")]
    for tick in (n / 4 for n in range(int(4 * low) + 1, int(4 * high) + 1)):
        parts.append(f'<path d="M{x(tick)} {top - 4}V{bottom}" stroke="{"#222" if tick == 1 else "#ddd"}"/>')
        parts.append(text(x(tick), bottom + 16, f"{tick:g}x", "middle"))
    for i, row in enumerate(rows):
        y, (start, end) = top + pitch * i, sorted((x(1), x(row.speed_up)))
        colour = colours[row.case.links[0]]
        parts += [
            text(left - 8, y + 11, ", ".join(row.label[:4]), "end"),
            f'<rect x="{start}" y="{y}" width="{end - start:.1f}" height="13" fill="{colour}"/>',
            f'<path d="M{x(min(row.ratios))} {y + 6.5}H{x(max(row.ratios))}" stroke="#222"/>',
            text(left + span + 12, y + 11, f"{row.speed_up:.2f}x  {row.peer}"),
        ]
    size = f'width="{left + span + 200}" height="{bottom + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
