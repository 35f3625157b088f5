"""Simulates `auto` against every other table, upstream's included, at each one's memory.

python -m benchmarks.schedules_auto [--svg FILE] [--profiles N]
"""

import argparse
import time
from pathlib import Path

from tests.pipeline.upstream import PROFILES, SCHEDULES, upstream_table
from torch_5d.pipeline import Costs, simulator
from torch_5d.pipeline.schedules import auto, registry

WIDTH, HEIGHT, MARGIN = 470, 340, 56  # of one plot, in pixels
MOST_MEMORY, MOST_IDLE = 25, 0.5
INK = {"ours": "#2b6cb0", "upstream": "#b7501a", "auto": "#1f7a5c"}


def score(table, share):
    timeline = simulator.simulate(table, share.scaled(table.ranks / table.stages))
    return simulator.memory(table), timeline


def rivals(p, m, share):
    """Each other schedule's memory and timeline."""
    tables = {name: upstream_table(name, p, m) for name in SCHEDULES}
    for name in registry.NAMES[:-1]:
        tables[name] = registry.build(name, p, m, costs=share.scaled(p / len(registry.layout(name, p))))
    return {name: score(table, share) for name, table in tables.items()}


def compare(p, m, share):
    others, slowest, found = rivals(p, m, share), 0.0, {}
    limits = {memory for memory, _ in others.values() if memory < 2 * p} | {2 * p}
    for memory in limits:
        start = time.process_time()
        found[memory] = simulator.simulate(auto.choose(p, m, share, memory, 2)).bubble
        slowest = max(slowest, time.process_time() - start)
    ratios = {name: found[min(memory, 2 * p)] / t.bubble for name, (memory, t) in others.items()}
    two_ended, floor = ratios.pop("dualpipe"), (p - 1) * (share.forward / 2 + share.hop)
    figures = (max(ratios.values()), two_ended, found[p] / floor, found[2 * p] / floor)
    return f"| {p} | {m} | {share.hop:g} | {' | '.join(f'{x:.2f}' for x in figures)} | {slowest:.1f} |"


def plot(p, m, share, left, title):
    def at(memory, idle):
        return round(left + WIDTH * memory / MOST_MEMORY, 1), round(
            MARGIN + HEIGHT * (1 - idle / MOST_IDLE), 1
        )

    def text(point, words, dx=0, dy=0, anchor="start", ink="#1a1a1a"):
        x, y = point[0] + dx, point[1] + dy
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{ink}">{words}</text>'

    def line(points, ink, style=""):
        path = " ".join(f"{x},{y}" for x, y in points)
        return f'<polyline points="{path}" fill="none" stroke="{ink}" {style}/>'

    yield text(at(0, MOST_IDLE), title, dy=-10)
    yield text(at(MOST_MEMORY / 2, 0), f"peak activations, of 1/{p} of the model", dy=34, anchor="middle")
    for idle in (k / 10 for k in range(6)):
        yield line([at(0, idle), at(MOST_MEMORY, idle)], "#dddddd") + text(
            at(0, idle), f"{idle:.0%}", -6, 4, "end"
        )
    for memory in range(0, MOST_MEMORY, 4):
        yield text(at(memory, 0), memory, dy=16, anchor="middle")
    floor = (p - 1) * (share.forward / 2 + share.hop)
    floor /= floor + m * (share.forward + share.input + share.weight)
    yield line([at(0, floor), at(MOST_MEMORY, floor)], "#777777", 'stroke-dasharray="4"')
    yield text(at(0, floor), "floor", 4, 13, ink="#777777")
    limits = [*range(3, 2 * p + 1), m]
    curve = [at(x, simulator.simulate(auto.choose(p, m, share, x, 2)).idle) for x in limits]
    yield line([point for point in curve if point[1] >= MARGIN], INK["auto"], 'stroke-width="2.5"')
    yield text(curve[-1], "auto", dy=15, anchor="end", ink=INK["auto"])
    labels = {}
    for name, (memory, timeline) in sorted(
        rivals(p, m, share).items(), key=lambda item: item[0] in SCHEDULES
    ):
        labels.setdefault(at(memory, timeline.idle), []).append(name)
    below = MARGIN + HEIGHT * (1 - floor / MOST_IDLE) + 4
    for (x, y), names in sorted(labels.items(), key=lambda item: -item[0][1]):
        inks = [INK["upstream" if name in SCHEDULES else "ours"] for name in names]
        words = ", ".join(
            f'<tspan fill="{ink}">{name}</tspan>' for name, ink in zip(names, inks, strict=True)
        )
        if x > left + 0.8 * WIDTH:
            yield text((x, y), words, dx=7, dy=4)
        else:  # The labels stand in one column, each clear of the one below.
            below = min(y, below - 14)
            end = (left + 0.63 * WIDTH, round(below, 1))
            yield line([(x, y), end], "#bbbbbb", 'stroke-width="0.6"') + text(end, words, 3, 4)
        yield from (f'<circle cx="{x}" cy="{y}" r="{4 - 2 * k}" fill="{ink}"/>' for k, ink in enumerate(inks))


def picture():
    p, m, f, i, w, hop = PROFILES[0]
    width, height = 2 * (WIDTH + MARGIN) + 60, HEIGHT + MARGIN + 50
    heading = (
        f"Idle share of a step, simulated: {p} ranks, {m} microbatches. Ours in blue, upstream's in orange."
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
        f'<text x="{MARGIN}" y="22" font-size="14">{heading}</text>',
        *plot(p, m, Costs(f, i, w, hop), MARGIN, f"a hop of {hop} µs"),
        *plot(p, m, Costs(f, i, w, 4 * hop), WIDTH + 2 * MARGIN, f"a hop of {4 * hop} µs"),
    ]
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--svg", type=Path, help="plot the first profile instead")
    parser.add_argument("--profiles", type=int, nargs="+", default=range(len(PROFILES)), help="by number")
    args = parser.parse_args()
    if args.svg:
        args.svg.write_text(picture(), encoding="utf-8")
        return
    print("Simulated: auto's bubble as a multiple of others', and its slowest search in CPU seconds.")
    print("| p | m | hop | best rival | dualpipe | floor, memory p | floor, memory 2p | seconds |")
    print("| --- " * 8 + "|")
    for p, m, f, i, w, hop in (PROFILES[k] for k in args.profiles):
        for slower in (1, 4):
            print(compare(p, m, Costs(f, i, w, slower * hop)), flush=True)


if __name__ == "__main__":
    main()
