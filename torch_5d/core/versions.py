"""The releases of torch, transformers and TRL that the package runs on. It imports none of them."""

import re
import sys
import warnings
from importlib import metadata

# The oldest release that works, the newest that is tested, and the first that is refused.
RELEASES: dict[str, tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]] = {
    "torch": ((2, 11), (2, 16), (3,)),
    "transformers": ((5, 26), (5, 27), (6,)),
    "trl": ((1, 20), (1, 20), (2,)),
}


class VersionError(ImportError):
    """The installed release of a package is one that torch-5d cannot run on."""


def require(package: str) -> None:
    """Refuses an unsupported release, and warns of one newer than the tested ones.

    A package that is not installed is left to its import, which says so.
    """
    try:
        found = str(getattr(sys.modules.get(package), "__version__", None) or metadata.version(package))
    except metadata.PackageNotFoundError:
        return
    release = tuple(map(int, re.findall(r"\d+", found)[:2]))
    oldest, tested, refused = RELEASES[package]
    first, last, beyond = (".".join(map(str, numbers)) for numbers in RELEASES[package])
    if not oldest <= release < refused:
        raise VersionError(
            f"torch-5d needs {package} {first} or a later {oldest[0]}.x, and {found} is installed. "
            f'Run: pip install "{package}>={first},<{beyond}"'
        )
    if release > tested:
        warnings.warn(
            f"torch-5d is tested with {package} {first} to {last}, and {found} is installed. "
            "Run `torch-5d check` on your layout before you train.",
            stacklevel=1,
        )
