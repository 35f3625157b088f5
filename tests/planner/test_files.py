import tomllib

from torch_5d.planner.report.files import as_toml


def test_toml_reads_back_without_its_nones():
    table = {
        "first": {"inner": {"a b": 1e-8}, "after": [[1, 2], [3]], "text": 'C:\\é "x"\n\t\x7f\x00'},
        "rows": [{"x": 1.0}, {"x": float("inf")}],
        "empty": [],
        "last": True,
    }
    text = as_toml(["A note."], table | {"none": None, "more": {"none": None, "sizes": (1, 2)}})
    assert text.startswith("# A note.\n")
    assert tomllib.loads(text) == table | {"more": {"sizes": [1, 2]}}
