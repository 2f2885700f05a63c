"""The `sparsekit` command.

A command is a module here with a docstring, `add_arguments(parser)` and `run(arguments) -> int`.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ._output import BAD_INPUT, print_error, print_note

COMMANDS = ("solve", "info", "convert", "doctor")

_INTERRUPTED, _BROKEN_PIPE = 130, 141
# What bad input or a lacking machine raises. Anything else is a bug, and keeps its traceback.
_EXPECTED = (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"sparsekit: {message}; see '{self.prog} --help'\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program's name. By default, those of this process.

    Returns
    -------
    int
        The exit status.

    Examples
    --------
    >>> import tempfile, scipy.sparse as sp, sparsekit as sk
    >>> from sparsekit.cli import main
    >>> path = tempfile.mkdtemp() + "/A"
    >>> sk.save(f"{path}.mtx", sp.eye_array(3))
    >>> main(["convert", f"{path}.mtx", f"{path}.h5"])  # doctest: +ELLIPSIS
    wrote ...
    0
    """
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("sparsekit: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # as under `head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except _EXPECTED as error:
        if arguments.traceback:
            raise
        print_error(error, getattr(arguments, "json", False))
        return BAD_INPUT
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sparsekit", description="Solve, inspect and convert sparse matrices.")
    parser.add_argument("--version", action="version", version=f"sparsekit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        # Without abbreviations, a new option can never break a script.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        command.set_defaults(run=module.run)
    return parser


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print_note(f"warning: {message}")
