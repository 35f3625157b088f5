"""Imports run one way between folders, a class name means one thing, and private names have two homes."""

import ast
import re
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
    testing
    train trainers
    planner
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


COMPAT = Path("core/compat.py"), Path("core/hf_compat.py")
PRIVATE = re.compile(r"_[a-z]\w*")
INTERNAL = re.compile(r"(transformers|peft|datasets)\.[a-z_]\w*|torch(\.\w+)*\._[A-Za-z]")
DOCUMENTED = {"peft.get_peft_model", "peft.get_peft_model_state_dict"}
STANDARD = {"_replace", "_asdict", "_fields", "_make", "_exit", "_current_frames"}
# Our own attributes that are set through `vars`, our own module, and the ends of keys.
NOT_NAMES = re.compile(
    "_(stands_for|handler|block_index|reads|like|tflops|gb_per_s|us|gib|microbatches|experts|dtype|ft"
    "|(flex|varlen)(_attn)?|(per_)?layer|parallelize|backward|bias|latency_us|irope|validation|blocks|scales|scale_inv)"
)


def private_names(tree):
    """Underscore attributes, also as strings, and the libraries' inner modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match(r"_[A-Za-z]", node.attr):
            if not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")):
                yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if PRIVATE.fullmatch(node.value) or INTERNAL.match(node.value):
                yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                if INTERNAL.match(path) and path not in DOCUMENTED:
                    yield path


def test_private_names_of_libraries_stay_in_the_compat_modules():
    ours = {
        node.attr
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
    }
    strays = [
        f"{path}: {name}"
        for path, tree in TREES.items()
        # Each of these folders is written for one release of torchtitan or TRL, and uses its private names.
        if path not in COMPAT and not path.parent.match("titan/v*") and path.parts[0] != "trainers"
        for name in private_names(tree)
        if name not in ours | STANDARD and not NOT_NAMES.fullmatch(name)
    ]
    assert not strays, "\n".join(strays)


def test_each_way_to_reach_a_private_name_is_seen():
    for line in (
        "model._from_config(config)",
        "getattr(model, '_tp_plan')",
        "from transformers import core_model_loading",
        "from datasets.utils.file_utils import xopen",
        "sys.modules.get('peft.tuners.lora')",
        "import torch._dynamo",
        "from torch.utils import _pytree",
    ):
        assert list(private_names(ast.parse(line))), line
