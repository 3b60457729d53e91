"""``python -m matchops.compat``: runs a script as Python would, after ``install()``."""

import argparse
import runpy
import sys
from pathlib import Path

from ._children import install_in_children_too


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m matchops.compat",
        description="Run a script with matchops in place of the packages that it replaces.",
    )
    parser.add_argument("-m", action="store_true", help="the script is the name of a module")
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="script", help="and its arguments"
    )
    arguments = parser.parse_args()
    script, sys.argv[:] = arguments.command[0], arguments.command
    if not (arguments.m or Path(script).exists()):
        parser.error(f"there is no file {script}")
    install_in_children_too()
    if arguments.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(script).resolve().parent))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
