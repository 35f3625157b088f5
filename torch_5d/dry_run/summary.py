"""A dry run's document as text."""

from typing import Any

_ITEMS = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "compute_weights": "weights as computed with",
    "staging": "ZeRO's buffers",
    "activations": "activations and temporaries",
}


def as_text(document: dict[str, Any]) -> str:
    plan = document["plan"]
    sizes = document["mesh"] | {name: plan[name] for name in ("ep", "expert_tp")}
    settings = [f"{name}={size}" for name, size in sizes.items() if size > 1]
    settings += [f"schedule={plan['schedule']}"] * (sizes["pp"] > 1)
    settings += [f"{name}={plan[name]}" for name in ("zero", "microbatches", "recompute")]
    settings += [name for name in ("offload_activations", "offload_weights", "fp8") if plan[name]]
    lines = [
        f"{document['parameters']:,} parameters on {document['world_size']:,} ranks: {', '.join(settings)}",
        "",
        _memory(document),
        *(f"  {_ITEMS[item]:<30}{gib:>10,.2f}" for item, gib in document["memory_items_gib"].items()),
    ]
    if document["host_gib"]:
        lines += ["", *_host(document)]
    if document["collectives"]:
        lines += ["", f"{'Sent in a step':<18}{'over':<14}{'ranks':>10}{'calls':>10}{'bytes':>14}"]
    lines += [
        f"  {one['collective']:<16}{one['dimension']:<14}{one['ranks']:>10,}{one['calls']:>10,}"
        f"{_size(one['bytes']):>14}"
        for one in document["collectives"]
    ]
    if document["documents"]:
        lines += ["", *_documents(document["documents"])]
    for warning in document["memory_warnings"]:
        lines += ["", warning]
    if document["extrapolated"]:
        lines += ["", "These figures are extrapolated from two steps with fewer microbatches."]
    return "\n".join(lines)


def _memory(document: dict[str, Any]) -> str:
    line = f"Rank {document['rank']:,} peaks at {document['memory_gib']:,.2f} GiB"
    if document["gpu"] is None:
        return line
    verdict = "fits" if document["memory_gib"] <= document["usable_gib"] else "does not fit"
    return f"{line}, which {verdict} the {document['usable_gib']:g} GiB usable on {document['gpu']}"


def _documents(found: dict[str, Any]) -> list[str]:
    sent = ", ".join(
        f"{_size(size)} over {name}" for name, size in found["dimension_bytes"].items() if size > 2**10
    )
    return [
        "That is for full rows of one document each.",
        f"The data's first {found['rows']:,} rows have {found['count']:,} documents, "
        f"of at most {found['longest']:,} tokens, and {found['padding']:.0%} padding.",
        f"On those it peaks at {found['memory_gib']:,.2f} GiB{f', and sends {sent}' * bool(sent)}.",
    ]


def _host(document: dict[str, Any]) -> list[str]:
    node, there = document["node_host_gib"], document["usable_host_gib"]
    line = f"It offloads {document['host_gib']:,.2f} GiB, and a node of such ranks {node:,.2f} GiB"
    out, back = (_size(document["host_link_bytes"].get(way, 0)) for way in ("to_host", "to_device"))
    link = f"A step copies {out} to the host and {back} back"
    if document["gpu"] is not None:
        line += f", which {'fits' if node <= there else 'does not fit'} the host's {there:,g} GiB"
        link += f", in {document['host_link_seconds']:,.1f} s of the link's time"
    items = [f"  {_ITEMS[item]:<30}{gib:>10,.2f}" for item, gib in document["host_items_gib"].items()]
    return [line, *items, link]


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"
