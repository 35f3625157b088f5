"""A timeline as text and as SVG."""

from html import escape

from torch_5d.pipeline.simulator import Timeline
from torch_5d.pipeline.table import Action, Pair, Table

# For a rank's first stage, and lighter for its second; further stages alternate.
COLOURS = {
    "F": ("#2b6cb0", "#9cc7f0"),
    "B": ("#b7501a", "#f6b98a"),
    "I": ("#1f7a5c", "#97dbbf"),
    "W": ("#6b4aa0", "#cdb9ec"),
}
MEANINGS = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}
_INK = ("#ffffff", "#1a1a1a")
_ROW, _LEFT, _TOP, _WIDEST = 26, 60, 40, 1800  # pixels


def text(timeline: Timeline, width: int = 120, colour: bool = False) -> str:
    """A line a rank. An action is its kind and microbatch, small on a rank's second stage; idling is dots."""
    table, shades = timeline.table, _shades(timeline.table)
    margin = len(str(table.ranks - 1))
    scale = _scale(timeline, len(str(table.microbatches - 1)) + 2, max(width - margin - 1, 1))
    lines = []
    for rank in range(table.ranks):
        line, column = f"{rank:>{margin}} ", 0
        for action in table.actions(rank):
            start, end = (int(time * scale + 0.5) for time in timeline.spans[action])
            if end > start:
                line += "." * (start - column) + _cell(
                    action, end - start, shades[rank, action.stage], colour
                )
                column = end
        lines.append((line + "." * (int(timeline.time * scale + 0.5) - column)).rstrip())
    return "\n".join(lines)


def legend(table: Table, colour: bool = False) -> str:
    entries = [f"{_paint(k, k, 0) if colour else k} {MEANINGS[k]}" for k in _kinds(table)]
    second = [f"{'lighter' if colour else 'small'}: a rank's second stage"] * any(_shades(table).values())
    return "  ".join([*entries, ". idle", *second])


def svg(timeline: Timeline, title: str) -> str:
    """Each action is a box with its microbatch. A line under two boxes marks a pair."""
    table, shades = timeline.table, _shades(timeline.table)
    digits = len(str(table.microbatches - 1))
    scale = _scale(timeline, 7 * digits + 8, _WIDEST)
    length, bottom = timeline.time * scale, _TOP + _ROW * table.ranks
    width, height = max(_LEFT + length + 16, 860), bottom + 40
    out = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="sans-serif" font-size="11">',
        f'<rect width="{width:.0f}" height="{height}" fill="#ffffff"/>',
        f'<text x="{_LEFT}" y="24" font-size="14">{escape("".join(filter(str.isprintable, title)))}</text>',
    ]
    for rank, row in enumerate(table.rows):
        y = _TOP + _ROW * rank
        out += [f'<text x="8" y="{y + 15}">rank {rank}</text>', _box(_LEFT, y, length, "#eeeeee")]
        for action in table.actions(rank):
            start, end = (_LEFT + time * scale for time in timeline.spans[action])
            shade = shades[rank, action.stage]
            out.append(_box(start, y, end - start - min(1, (end - start) / 8), COLOURS[action.kind][shade]))
            if end - start >= 6.5 * digits + 1:
                place = f'x="{(start + end - 1) / 2:.1f}" y="{y + 15}" text-anchor="middle"'
                out.append(f'<text {place} fill="{_INK[shade]}">{action.microbatch}</text>')
        for pair in (cell for cell in row if isinstance(cell, Pair)):
            start, end = timeline.spans[pair.forward][0] * scale, timeline.spans[pair.backward][1] * scale
            out.append(_box(_LEFT + start + 1, y + 22, max(end - start - 3, 0), _INK[1], height=2))
    return "\n".join([*out, *_svg_legend(table, bottom + 8), "</svg>\n"])


def _svg_legend(table: Table, y: int) -> list[str]:
    out, x, several = [], _LEFT, any(_shades(table).values())
    for kind in _kinds(table):
        out += [_box(x + 12 * i, y, 12, COLOURS[kind][i], height=14) for i in range(1 + several)]
        out.append(f'<text x="{x + 17 + 12 * several}" y="{y + 11}">{kind} {MEANINGS[kind]}</text>')
        x += 135
    notes = ["lighter: a rank's second stage"] * several
    notes += ["underlined: a pair"] * any(isinstance(cell, Pair) for row in table.rows for cell in row)
    return [*out, f'<text x="{x + 20}" y="{y + 11}">{"; ".join(notes)}</text>']


def _box(x: float, y: int, width: float, fill: str, height: int = 21) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.2f}" height="{height}" fill="{fill}"/>'


def _scale(timeline: Timeline, label: float, width: float) -> float:
    """Length for a unit of time: enough to label the shortest action, if the step then fits the width."""
    shortest = min((end - start for start, end in timeline.spans.values() if end > start), default=0.0)
    return min(label / shortest, width / timeline.time) if shortest else 0.0


def _shades(table: Table) -> dict[tuple[int, int], int]:
    """For each (rank, stage), 0 and 1 in turn. DualPipe's two directions get one each."""
    shades, counts = {}, [0] * table.ranks
    for stage, ranks in enumerate(table.placement):
        for copy, rank in enumerate(ranks):
            shades[rank, stage] = copy if len(ranks) > 1 else counts[rank] % 2
            counts[rank] += 1
    return shades


def _kinds(table: Table) -> list[str]:
    used = {action.kind for action in table.rank_of}
    return [kind for kind in COLOURS if kind in used]


def _cell(action: Action, width: int, shade: int, colour: bool) -> str:
    kind, number = action.kind.lower() if shade else action.kind, str(action.microbatch)
    labels = (kind + number, number if colour else kind, kind)
    label = next(label for label in labels if len(label) <= width).ljust(width)
    return _paint(label, action.kind, shade) if colour else label


def _paint(label: str, kind: str, shade: int) -> str:
    ink, paper = (";".join(map(str, bytes.fromhex(c[1:]))) for c in (_INK[shade], COLOURS[kind][shade]))
    return f"\x1b[38;2;{ink};48;2;{paper}m{label}\x1b[0m"
