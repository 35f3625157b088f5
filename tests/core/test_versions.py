import sys
import tomllib
from types import SimpleNamespace

import pytest

from tests.docs.programs import ROOT
from torch_5d.core import versions


def require(monkeypatch, package, version):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, package, SimpleNamespace(__version__=version))
        versions.require(package)


@pytest.mark.parametrize("package,version", [("torch", "2.9.1+cu128"), ("transformers", "4.57.6")])
def test_an_unsupported_release_is_refused_with_the_way_out(monkeypatch, package, version):
    with pytest.raises(ImportError) as caught:
        require(monkeypatch, package, version)
    assert f'{version} is installed. Run: pip install "{package}>=' in str(caught.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["2.11.0a0+gitabc", "2.13.0+cpu", "2.16.1"])
def test_a_supported_torch_is_silent(monkeypatch, version):
    require(monkeypatch, "torch", version)


@pytest.mark.parametrize("package,version", [("torch", "2.99.0.dev1"), ("transformers", "5.99.0")])
def test_a_newer_release_gets_a_warning(monkeypatch, package, version):
    with pytest.warns(UserWarning, match=f"tested with {package} .* {version} is installed.*torch-5d check"):
        require(monkeypatch, package, version)


def test_the_package_declares_the_same_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = " ".join(project["dependencies"] + extras["transformers"] + extras["trainers"])
    for package, ((major, minor), _, _) in versions.RELEASES.items():
        assert f"{package}>={major}.{minor}" in declared
