"""The manual's programs run, its links resolve, and its reference is whole."""

import ast
import dataclasses
import re
import textwrap
from xml.etree import ElementTree

import pytest

import torch_5d as t5
from tests.docs.programs import ROOT, run
from tests.test_structure import ORDER
from torch_5d.cli import COMMANDS

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(language):
    found = []
    for page in PAGES:
        codes = [code for _, kind, code in _FENCE.findall(text(page)) if kind == language]
        found += [pytest.param(textwrap.dedent(code), id=f"{page.stem}-{i}") for i, code in enumerate(codes)]
    return found


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", _FENCE.sub("", text(page)))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", _FENCE.sub("", text(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_block_runs_as_printed(code, tmp_path):
    ranks = re.match(r"# torch-5d launch --nproc (\d+)", code)
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    run(tmp_path / "example.py", tmp_path, int(ranks[1]) if ranks else 0)


@pytest.mark.parametrize("code", blocks("py"))
def test_a_fragment_uses_only_names_that_exist(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "t5":
            assert node.attr in t5.__all__


def test_the_runner_reports_a_rank_that_fails(tmp_path):
    program = "import os, time\nassert os.environ['RANK'] == '0', 'planted'\ntime.sleep(600)"
    (tmp_path / "example.py").write_text(program)
    with pytest.raises(AssertionError, match="planted"):
        run(tmp_path / "example.py", tmp_path, ranks=2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_it_names_exist(page):
    paths = re.findall(r"(?<![\w/.-])((?:\w+/)+\w+\.py)\b", text(page))
    assert [x for x in paths if not ((ROOT / x).exists() or (ROOT / "torch_5d" / x).exists())] == []


def test_the_architecture_has_every_folder_in_import_order():
    table = text(ROOT / "docs/architecture.md").partition("| folder or module |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)", line.split("|")[1]) for line in table.splitlines()[2:]]
    assert rows == [line.split() for line in ORDER.strip().splitlines()[:-1]]


def test_the_readme_lists_every_page():
    listed = {(ROOT / link.partition("#")[0]) for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in listed] == []


@pytest.mark.parametrize("name", ["data", "tensor", "context", "experts", "pipeline"])
def test_each_dimension_has_a_picture(name):
    pictures = [link for link in links(ROOT / "docs" / f"{name}.md") if link.endswith(".svg")]
    assert pictures
    assert all(ElementTree.parse(ROOT / "docs" / link).getroot().tag.endswith("svg") for link in pictures)


def test_the_reference_has_every_public_name():
    code = " ".join(re.findall(r"`[^`\n]+`", text(ROOT / "docs" / "interface.md")))
    names = [*t5.__all__, *(field.name for field in dataclasses.fields(t5.Plan))]
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []


def test_the_manual_has_every_command():
    manual = "".join(map(text, PAGES))
    assert [name for name in COMMANDS if f"torch-5d {name.replace('_', '-')}" not in manual] == []


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(text(path)) for path in (ROOT / "torch_5d").rglob("*.py")]
    strings = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    source = "\n".join(x for x in strings if isinstance(x, str))
    messages = text(ROOT / "docs/troubleshooting.md").partition("\n## Failures")[0]
    quoted = re.findall(r"^\| `([^`]+)` \|", messages, re.MULTILINE)
    assert quoted
    assert [quote for quote in quoted if not all(part.strip() in source for part in quote.split("…"))] == []
