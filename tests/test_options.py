"""An option is stated in the schema, and `Plan`, recipes, flags and the manual follow it."""

import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import torch_5d as t5
from torch_5d.config.options import KINDS, RECIPE_KEYS, PlanOptions
from torch_5d.recipe.keys import Torch5D
from torch_5d.recipe.reader import KEYS

DOCS = Path(__file__).parents[1] / "docs"
DEFAULTS = {field.name: field.default for field in fields(PlanOptions)}
USES_THE_NEW_OPTION = """
import argparse
from torch_5d.cli import check
from torch_5d.plan import Plan, PlanError
from torch_5d.recipe.layout import lay_out, world_of
from torch_5d.recipe.reader import read_recipe, shipped

recipe = read_recipe(next(iter(shipped())), {"torch_5d.lookahead": "3"})[0]
parser = argparse.ArgumentParser()
check.add_parser(parser.add_subparsers())
flagged = check._layout(parser.parse_args(["check", "model", "--lookahead", "4"]), None)[1]
print(Plan().lookahead, lay_out(recipe, world_of(recipe)).plan.lookahead, flagged.lookahead)
try:
    Plan(lookahead=0)
except PlanError as error:
    print(error)
"""


def rows(page):
    """The other cells of each table row, by each name in its first."""
    lines = [line.split("|")[1:] for line in (DOCS / page).read_text().splitlines() if line.startswith("| `")]
    found = {}
    for first, *rest in lines:
        for name in re.findall(r"`([\w.]+)`", first):
            found.setdefault(name, []).append(rest)
    return found


def test_a_new_option_takes_the_schema_and_the_one_that_reads_it(tmp_path):
    package = Path(shutil.copytree(Path(t5.__file__).parent, tmp_path / "torch_5d"))
    path, line = package / "config/options.py", 'lookahead: int = _option(2, COUNT, "blocks gathered ahead")'
    path.write_text(path.read_text().replace("    fp8: bool", f"    {line}\n    fp8: bool"))
    command = [sys.executable, "-c", USES_THE_NEW_OPTION]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "2 3 4\nPlan cannot take lookahead=0. Use a whole number from 1.\n", done.stderr


def test_plan_has_the_schemas_fields_in_order():
    own = [(field.name, str(field.default).removeprefix("torch.")) for field in fields(t5.Plan)]
    assert own == [(name, str(default)) for name, default in DEFAULTS.items()]


def test_recipes_have_the_schemas_keys_and_defaults():
    assert set(RECIPE_KEYS.values()) <= set(KEYS)
    shared = {field.name: field.default for field in fields(Torch5D) if field.name in DEFAULTS}
    assert shared == {
        name: DEFAULTS[name] for name, key in RECIPE_KEYS.items() if key.startswith("torch_5d.")
    }


def test_the_reference_has_each_option_with_its_default_and_choices():
    table = rows("interface.md")
    for name, default in DEFAULTS.items():
        cells = table[name][0]
        assert default is None or str(default).replace("float", "fp") in cells[0], name
        assert [x for x in KINDS[name].choices if f'`"{x}"`' not in "".join(cells)] == [], name


def test_the_recipes_page_has_each_options_key_with_its_default():
    table = rows("recipes.md")
    assert [key for key in RECIPE_KEYS.values() if key not in table] == []
    for name, key in RECIPE_KEYS.items():
        if key.startswith("torch_5d.") and DEFAULTS[name] is not None:
            assert str(DEFAULTS[name]).lower() in table[key][0][0], key
