"""A report in words, and as a table."""

from collections.abc import Sequence

from torch_5d.config.options import PINS
from torch_5d.pipeline.schedules import registry
from torch_5d.planner.cost.estimate import Estimate
from torch_5d.planner.layout import Workload

_CAUSES = {
    "compute": "compute",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer",
    "host": "waiting for the host link",
}


def count(number: float) -> str:
    """As in 405.9B."""
    size, letter = next(
        ((10**n, x) for n, x in ((12, "T"), (9, "B"), (6, "M"), (3, "K")) if number >= 10**n), (1, "")
    )
    return f"{number / size:.4g}{letter}"


def amount(size: float) -> str:
    unit, name = next(
        ((2**n, x) for n, x in ((40, "TiB"), (30, "GiB"), (20, "MiB")) if size >= 2**n), (2**10, "KiB")
    )
    return f"{size / unit:.1f} {name}"


def cause(key: str) -> str:
    return _CAUSES.get(key, f"waiting for {key}")


def heading(work: Workload) -> str:
    name = "".join(filter(str.isprintable, f"{work.shape.name} on {work.gpus:,} x {work.hardware.name}"))
    shape = work.shape
    trained = f" ({count(shape.trained_parameters)} train)" * (shape.trained_parameters != shape.parameters)
    return (
        f"{name}: {count(shape.parameters)} parameters{trained}, {work.global_batch:,} sequences of "
        f"{work.seq_len:,} tokens a step. All figures are predicted."
    )


def mesh(layout: Estimate) -> str:
    names = ("pp", "dp", "cp", "tp")
    sizes = " x ".join(f"{name} {getattr(layout, name)}" for name in names if getattr(layout, name) > 1)
    return (sizes or "one GPU") + f", ep {layout.ep}" * (layout.ep > 1)


def offloaded(layout: Estimate) -> list[str]:
    return ["activations"] * layout.offload_activations + ["weights"] * layout.offload_weights


def described(layout: Estimate) -> str:
    chunks = f" with {layout.chunks} chunks" * registry.entry(layout.schedule).any_chunks
    schedule = f"{layout.schedule}{chunks}, " * (layout.pp > 1)
    batch = f"{layout.microbatches:,} microbatch{'es' * (layout.microbatches > 1)} of {layout.micro_batch}"
    away = f", {' and '.join(offloaded(layout))} on the host" * bool(offloaded(layout))
    return f"{mesh(layout)}, ZeRO-{layout.zero}, {schedule}{batch}, recompute {layout.recompute}{away}"


def cells(layouts: Sequence[Estimate], tokens: float | None) -> list[list[str]]:
    """The table's heading, and then its rows."""
    offloads = any(map(offloaded, layouts))
    rows = [
        [*PINS, *["offload"] * offloads, "GiB", "fits", "step s", "MFU", "tokens/s"] + ["days"] * bool(tokens)
    ]
    for x in layouts:
        figures = ["both" if len(away := offloaded(x)) > 1 else (*away, "none")[0]] * offloads + [
            f"{x.memory_gib:.1f}",
            "yes" if x.fits else "no",
            f"{x.step_seconds:#.4g}".rstrip("."),
            f"{x.mfu:.1%}",
        ]
        days = [f"{x.days(tokens):,.1f}"] if tokens else []
        rows.append([*(str(getattr(x, key)) for key in PINS), *figures, count(x.tokens_per_second), *days])
    return rows


def table(layouts: Sequence[Estimate], tokens: float | None) -> str:
    rows = cells(layouts, tokens)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _memory(work: Workload, layout: Estimate) -> str:
    items = sorted(layout.memory.items(), key=lambda item: -item[1])
    where = f" on pipeline rank {layout.worst_pp_rank}" * (layout.pp > 1)
    listed = ", ".join(f"{item} {amount(size * 2**30)}" for item, size in items if size)
    whole = f"{amount(layout.memory_gib * 2**30)} of {work.hardware.usable_gib:.4g} GiB"
    host = (
        f" A node offloads {amount(layout.host_gib * 2**30)} of its host's {work.hardware.host_gib:,.0f} GiB."
    )
    return f"Memory:  {whole}{where}: {listed}.{host * bool(layout.host_gib)}"


def _step(layout: Estimate) -> list[str]:
    shares = sorted(
        ((seconds / layout.step_seconds, key) for key, seconds in layout.seconds.items()), reverse=True
    )
    causes = ", ".join(f"{cause(key)} {share:.0%}" for share, key in shares if share >= 0.005)
    sent = ", ".join(f"{key} {amount(size)}" for key, size in layout.traffic.items() if size)
    return [f"Step:    {layout.step_seconds:.4g} s: {causes}."] + [
        f"Traffic: {sent} from a rank in a step."
    ] * bool(sent)


def explanation(work: Workload, layouts: Sequence[Estimate], tokens: float | None) -> list[str]:
    best = layouts[0]
    lines = [
        f"{'Best:' if len(layouts) > 1 else 'Layout:':8} {described(best)}.",
        _memory(work, best),
        *_step(best),
    ]
    if work.documents:
        lines.append(f"Data:    {work.documents}. Memory is that of full rows.")
    if tokens:
        lines.append(f"Budget:  {count(tokens)} tokens take {best.days(tokens):,.1f} days.")
    slower = next((x for x in layouts if x.step_seconds > 1.005 * best.step_seconds), None)
    if slower:
        worst = max(best.seconds, key=lambda key: slower.seconds[key] - best.seconds[key])
        lines.append(
            f"Next:    {described(slower)}, is {slower.step_seconds / best.step_seconds - 1:.1%} slower: "
            f"{cause(worst)} takes {slower.seconds[worst]:.3g} s, against {best.seconds[worst]:.3g}."
        )
    return lines


def shortfall(work: Workload, closest: Estimate, gpus: int | None, pinned: bool) -> list[str]:
    on_gpu, on_host = closest.memory_gib - work.hardware.usable_gib, closest.host_gib - work.hardware.host_gib
    over = f"{amount(on_gpu * 2**30)} over" if on_gpu > 0 else f"{amount(on_host * 2**30)} over on the host"
    opening = "This layout does not fit:" if pinned else "Nothing fits. The leanest layout is"
    way = f"It would fit on {gpus:,} GPUs." if pinned and gpus else f"A layout fits on {gpus or 0:,} GPUs."
    if not gpus:
        way = "More GPUs would not help. Pin less, or shorten the sequence, or raise the batch."
    return [
        f"{opening} {described(closest)}. It is {over}.",
        _memory(work, closest),
        *_step(closest)[: 2 * pinned],
        way,
    ]
