"""A report as one HTML page with no script, and no other file."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

from torch_5d.core.errors import PlanError
from torch_5d.pipeline import picture, simulator
from torch_5d.planner.cost.estimate import Estimate, Estimator, layout_of
from torch_5d.planner.layout import Workload
from torch_5d.planner.report import text
from torch_5d.planner.search.best_first import EFFORT, Search
from torch_5d.planner.search.pins import MAX_GPUS, Pins

_SCALES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)  # of the GPUs that were asked about
_LEADERS = 2  # meshes from each count of nodes that get a row
_DRAWN = 8192  # actions, past which the picture is of a shorter step
_MESH = ("pp", "cp", "tp", "ep")

Mesh = tuple[int, ...]


def render(
    work: Workload,
    pins: Pins,
    layouts: Sequence[Estimate],
    explanation: Sequence[str],
    warnings: Sequence[str],
    tokens: float | None,
) -> str:
    heading, *rows = text.cells(layouts, tokens)
    title, _, sizes = text.heading(work).rpartition(": ")
    memory = [x.memory for x in layouts]
    return Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=escape(title),
        heading=escape(sizes),
        explanation="".join(f"<li>{escape(line)}</li>" for line in explanation),
        warnings="".join(f'<p class="warning">Warning: {escape(line)}</p>' for line in warnings),
        table=_row(heading, "th") + "".join(_row(row, "td") for row in rows),
        heatmap=_heatmap(work, pins, layouts),
        usable=f"{work.hardware.usable_gib:.4g}",
        memory=_bars(layouts, memory, "GiB", work.hardware.usable_gib),
        seconds=_bars(layouts, [{text.cause(k): v for k, v in x.seconds.items()} for x in layouts], "s"),
        schedule=_schedule(work, next((x for x in layouts if x.pp > 1), layouts[0])),
    )


def _row(cells: Iterable[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _bars(
    layouts: Sequence[Estimate], parts: Sequence[Mapping[str, float]], unit: str, limit: float = 0
) -> str:
    largest = max(sum(each.values()) for each in parts)
    shows_limit = 0 < limit < 4 * largest
    scale = 100 / max(largest, limit * shows_limit)
    line = f'<b class="limit" style="left:{limit * scale:.2f}%"></b>' * shows_limit
    used = [(i, name) for i, name in enumerate(parts[0]) if any(each[name] for each in parts)]
    out = [
        '<p class="legend">',
        *(f'<span><i class="c{i}"></i>{name}</span>' for i, name in used),
        '</p><div class="bars">',
    ]
    for layout, each in zip(layouts, parts, strict=True):
        boxes = "".join(
            f'<i class="c{i}" style="width:{each[name] * scale:.2f}%" '
            f'title="{name}: {each[name]:.3g} {unit}"></i>'
            for i, name in used
        )
        label = f'<span title="{text.described(layout)}">{text.mesh(layout)}</span>'
        out.append(f'{label}<div class="bar">{boxes}{line}</div><span>{sum(each.values()):.3g} {unit}</span>')
    return "".join([*out, "</div>"])


def _best(work: Workload, pins: Pins, top: int) -> list[Estimate] | None:
    """None if there is no such layout, whatever the memory."""
    try:
        return Search(work, pins).best(top, EFFORT // 8)
    except PlanError:
        return None


def _mesh(layout: Estimate) -> Mesh:
    return tuple(getattr(layout, name) for name in _MESH)


def _heatmap(work: Workload, pins: Pins, layouts: Sequence[Estimate]) -> str:
    """A row for each mesh that leads at some count of nodes, with dp taking the ranks that are left."""
    per_node, pins = work.hardware.gpus_per_node, dataclasses.replace(pins, dp=None)
    counts = [
        int(n)
        for scale in _SCALES
        if (n := work.gpus * scale) <= MAX_GPUS and (n % per_node == 0 or scale == 1)
    ]
    works = [dataclasses.replace(work, gpus=gpus) for gpus in counts]
    leaders = [
        list(layouts[:_LEADERS]) if w.gpus == work.gpus else _best(w, pins, _LEADERS) or [] for w in works
    ]
    meshes = sorted({_mesh(layout) for found in leaders for layout in found})

    def cell(column: int, mesh: Mesh) -> list[Estimate] | None:
        pinned = dataclasses.replace(pins, pp=mesh[0], cp=mesh[1], tp=mesh[2], ep=mesh[3])
        known = [x for x in leaders[column] if _mesh(x) == mesh and x.fits]
        found = _best(works[column], pinned, 1)
        return found and [min(found + known, key=lambda x: x.step_seconds)]

    grid = [[cell(column, mesh) for column in range(len(works))] for mesh in meshes]
    best = [max((row[c][0].mfu for row in grid if row[c]), default=0.0) for c in range(len(works))]  # type: ignore[index]
    shown = [found[0].mfu for row in grid for found in row if found]
    nodes = (
        f"<th>{-(-n // per_node):,} node{'s' * (n > per_node)}<small>{n:,} GPU{'s' * (n > 1)}</small></th>"
        for n in counts
    )
    out = [f"<tr>{''.join(f'<th>{name}</th>' for name in _MESH)}{''.join(nodes)}</tr>"]
    for mesh, row in zip(meshes, grid, strict=True):
        cells = (_heat(found, top, shown) for found, top in zip(row, best, strict=True))
        out.append(f"<tr>{''.join(f'<th>{size}</th>' for size in mesh)}{''.join(cells)}</tr>")
    return "".join(out)


def _heat(found: list[Estimate] | None, best: float, shown: Sequence[float]) -> str:
    if not found:
        return f'<td class="none">{"no such layout" if found is None else "does not fit"}</td>'
    layout, low, high = found[0], min(shown), max(shown)
    heat = (layout.mfu - low) / (high - low) if high > low else 1.0
    style = f"background:hsl(210 55% {94 - 64 * heat:.0f}%);color:{'#fff' if heat > 0.7 else '#111'}"
    marked = ' class="best"' * (layout.mfu == best)
    return (
        f'<td{marked} style="{style}" title="{text.described(layout)}; {layout.memory_gib:.1f} GiB">'
        f"{layout.mfu:.1%}<small>dp {layout.dp}, {layout.step_seconds:.3g} s</small></td>"
    )


def _schedule(work: Workload, layout: Estimate) -> str:
    step = Estimator(work).step(layout_of(layout))
    stages, m = len(layout.stage_layers), layout.microbatches
    count = min(m, max(min(3 * layout.pp, _DRAWN // (2 * stages)), layout.pp, 4))
    timeline = simulator.simulate(step.stages.table(count), step.costs())
    shorter = f" of the step's {m:,}" * (count < m)
    return picture.svg(
        timeline,
        f"{text.mesh(layout)}: {layout.schedule} on {count} microbatches{shorter}, idle {timeline.idle:.1%}",
    )
