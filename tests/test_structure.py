"""Imports run one way between folders, and a class name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

import torch_5d

PACKAGE = Path(torch_5d.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}

# Each imports only from earlier lines, so those on one line never import each other.
ORDER = """
    core
    config kernels
    tensor context expert zero pipeline
    plan
    models
    health
    runtime
    describe optim
    model
    weights
    checkpoint
    export recipe _parallelize
    testing planner
    train
    dry_run titan
    cli
    __init__ __main__
"""
LEVELS = {name: level for level, line in enumerate(ORDER.splitlines()) for name in line.split()}


def imported(tree):
    """The package's folders and top modules, also from inside functions. Public names count as their home."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            for alias in node.names:
                package, *inner = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package == "torch_5d" and inner:
                    yield torch_5d._HOMES.get(inner[0], inner[0]).partition(".")[0]


def test_imports_run_one_way():
    edges = {(path, path.with_suffix("").parts[0], x) for path, tree in TREES.items() for x in imported(tree)}
    assert {own for _, own, _ in edges} | {"core"} == set(LEVELS)
    assert [f"{path} imports {x}" for path, own, x in edges if x != own and LEVELS[x] >= LEVELS[own]] == []


def test_a_class_name_means_one_thing():
    homes = defaultdict(list)
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path.as_posix())
    # The manual shows both, each under its own subpackage.
    expected = {"Report": ["planner/report/result.py", "testing/report.py"]}
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == expected
