"""Tessera's Python tools. Each imports the packages that it needs only when it runs."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .reader import Checkpoint


def open(path: str | os.PathLike[str], *, verify: bool = True) -> "Checkpoint":
    """Opens a checkpoint of any format that `tessera inspect` reads, as a mapping of lazy arrays.

    With `verify=False` damaged payload is read as it is.
    """
    from .reader import Checkpoint

    return Checkpoint(path, verify)
