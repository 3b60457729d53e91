"""Carries ``install()`` into the processes that ``multiprocessing`` spawns, such as those of
distributed training. They import the script afresh, with nothing before it."""

import multiprocessing
from collections.abc import Callable
from multiprocessing import spawn

from ._install import install


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return install_in_children_too, ()


def install_in_children_too() -> None:
    """A child unpickles its preparation data before it imports the script."""
    install()
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {"matchops": _InstallsWhenUnpickled()}
    multiprocessing.set_forkserver_preload([])  # or the server would import the script first
