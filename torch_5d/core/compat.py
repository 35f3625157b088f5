"""Every private torch name that the package uses."""

from torch import Tensor


def version(x: Tensor) -> int:
    """A count that grows whenever `x` is changed in place."""
    return x._version
