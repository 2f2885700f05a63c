"""Solve A x = b for the matrix in a file."""

import argparse
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import sparsekit as sk
from sparsekit.solvers import METHODS, PRECONDITIONERS

from .._core.launchers import launched_task
from .._core.memory import require_memory
from ..files import FileFormatError, MatrixInfo, StreamedMatrix
from ..files._assemble import Array
from ..files._container import ROOT, ReadOptions, are_vectors
from ..files._destination import Destination
from ..files._detect import choose, open_container
from ..files._errors import reading
from ..files._load import read_rhs
from ..files._save import as_format, check_room, write
from ._input import add_input_arguments, file_path, load_or_stream, opened
from ._output import (
    BAD_INPUT,
    check_plot,
    plotting,
    print_error,
    print_json,
    print_note,
    print_table,
    shape_text,
)

if TYPE_CHECKING:
    from ..distributed import Ranks

_NOT_SOLVED = 1
_SUCCESSES = ("converged", "precision_limit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument_group("right-hand side (by default A @ ones)").add_argument
    add(
        "-b", "--rhs", type=file_path, metavar="FILE", help="text, CSV, .npy, Matrix Market or HDF5"
    )
    add("--rhs-name", metavar="NAME", help="its name in that file, or else in the matrix's file")

    add = parser.add_argument_group("solver").add_argument
    add("--method", choices=_choices(METHODS), default="auto")
    add("--preconditioner", choices=_choices([*PRECONDITIONERS, None]), default="auto")
    add("--rtol", type=float, help="relative residual to reach (1e-8; 1e-5 in single precision)")
    add("--atol", type=float, default=0.0, help="absolute residual that also suffices")
    add("--maxiter", type=int, help="most iterations")
    add("--device", help="such as cpu or cuda")

    add = parser.add_argument_group("across processes").add_argument
    add(
        "--distributed",
        action=argparse.BooleanOptionalAction,
        help="solve as one of several ranks; by default, if a launcher started several",
    )
    add("--timeout", type=float, metavar="SECONDS", help="how long ranks wait for each other (300)")

    add = parser.add_argument_group("results").add_argument
    add(
        "-o",
        "--output",
        type=file_path,
        metavar="FILE",
        help="write x: .txt, .csv, .npy, .mtx or .h5",
    )
    add("--output-name", metavar="NAME", help="its name in that file, or else in the matrix's file")
    add("--overwrite", action="store_true", help="replace an earlier solution or image")
    add("--keep-unconverged", action="store_true", help="write x even if the solve fails")
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=Path, metavar="IMAGE", help="draw the residual history")


def _choices(names: Any) -> list[str]:
    return list(dict.fromkeys(name or "none" for name in ("auto", *names)))


def run(arguments: argparse.Namespace) -> int:
    is_one_of_several = (task := launched_task()) is not None and task.size > 1
    if is_one_of_several if arguments.distributed is None else arguments.distributed:
        return _run_as_rank(arguments)
    check_plot(arguments, arguments.file, arguments.rhs, arguments.output)
    with opened(arguments.file, arguments) as container:
        name = choose(container, arguments.name)
        shape = container.describe(name).shape
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(
                f"{container.label_of(name)} has shape {shape}; expected a square matrix"
            )
        require_memory(64 * shape[0], f"solving for {shape[0]:,} unknowns")
        b, rhs = _given_rhs(arguments, shape[0], slice(0, shape[0]))
        destination = _destination(arguments, [(arguments.file, name), *rhs], b)
        A = load_or_stream(container, name, arguments.max_memory, progress=False)
        if not isinstance(A, StreamedMatrix):
            A = as_format(A, "bsr" if getattr(A, "format", None) == "bsr" else "csr")
        if b is None:
            b = A @ np.ones(shape[0], A.dtype if A.dtype.kind in "fc" else float)
        started = time.perf_counter()
        result = sk.solve(A, b, device=arguments.device, **_options(arguments))
        seconds = time.perf_counter() - started
    return _conclude(arguments, name, A, rhs, destination, result, seconds)


def _run_as_rank(arguments: argparse.Namespace) -> int:
    """Rank 0 writes and reports. The others wait for it, or torchrun would end it as they exit."""
    from .. import distributed
    from ..distributed._ranks import is_on_every_rank

    ranks = distributed.init(arguments.device, timeout=arguments.timeout)
    arguments.json &= not ranks.rank  # Standard output holds one object, whatever goes wrong.
    try:
        status = _solve_as_rank(arguments, ranks)
    except Exception as error:
        if arguments.traceback or not is_on_every_rank(error):
            raise
        if not ranks.rank:
            print_error(error, arguments.json)
        status = BAD_INPUT
    sys.stdout.flush()
    return int(ranks.all_gather(status)[0])


def _solve_as_rank(arguments: argparse.Namespace, ranks: "Ranks") -> int:
    from .. import distributed

    with ranks.together() as agree, opened(arguments.file, arguments) as container:
        name = choose(container, arguments.name)
        if arguments.max_memory is not None:
            raise ValueError("ranks load their rows and do not stream them; leave out --max-memory")
        agree(the_output=(arguments.output, arguments.output_name))
    reading = {key: getattr(arguments, key) for key in ("orientation", "shape", "follow_external")}
    A = distributed.load(arguments.file, name, **reading)
    with ranks.together() as agree:
        b, rhs = _given_rhs(arguments, A.shape[0], A.rows)
        agree(whether_b_is_given=b is not None)
        if not ranks.rank:
            check_plot(arguments, arguments.file, arguments.rhs, arguments.output)
            destination = _destination(arguments, [(arguments.file, name), *rhs], b)
    if b is None:
        b = A @ np.ones(A.rows.stop - A.rows.start, A.dtype)
    started = time.perf_counter()
    result = distributed.solve(A, b, **_options(arguments))
    seconds = time.perf_counter() - started
    if arguments.output or arguments.output_name:
        result = replace(result, x=distributed.gather(result.x, A))
    with ranks.together():
        if ranks.rank:
            return 0
        return _conclude(arguments, name, A, rhs, destination, result, seconds, ranks.size)


def _conclude(
    arguments: argparse.Namespace,
    name: str,
    A: Any,
    rhs: list[tuple[Path, str]],
    destination: Destination | None,
    result: sk.SolveResult,
    seconds: float,
    ranks: int = 1,
) -> int:
    """Write the solution and the report, and return the exit status."""
    statuses = [str(status) for status in np.atleast_1d(result.status)]
    solved = all(status in _SUCCESSES for status in statuses)
    written = destination if solved or arguments.keep_unconverged else None
    if written:
        write(written, result.x)
    if arguments.plot:
        with plotting(arguments) as axes:
            result.plot(axes)
    report = {
        "file": str(arguments.file),
        "name": name,
        "shape": A.shape,
        "nnz": A.nnz,
        "dtype": str(A.dtype),
        "streamed": isinstance(A, StreamedMatrix),
        "ranks": ranks,
        "rhs": _place(*rhs[0]) if rhs else None,
        "method": result.method,
        "preconditioner": result.preconditioner,
        "converged": result.converged,
        "status": statuses if result.x.ndim == 2 else statuses[0],
        "iterations": result.iterations,
        "residual": result.residual,
        "message": result.message,
        "seconds": seconds,
        "output": _place(written.path, written.name) if written else None,
    }
    (print_json if arguments.json else _print_report)(report)
    if not all(status == "converged" for status in statuses):
        unwritten = " No solution was written." if destination and not written else ""
        print_note(" ".join(result.message.split()) + unwritten)
    return 0 if solved else _NOT_SOLVED


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {key: getattr(arguments, key) for key in ("method", "rtol", "atol", "maxiter")}
    M = None if arguments.preconditioner == "none" else arguments.preconditioner
    return {**options, "preconditioner": M, "check": False, "progress": sys.stderr.isatty()}


def _given_rhs(
    arguments: argparse.Namespace, n: int, rows: slice
) -> tuple[Array | None, list[tuple[Path, str]]]:
    """Some `rows` of the right-hand sides for `n` unknowns, and where they came from."""
    if arguments.rhs is None and arguments.rhs_name is None:
        return None, []
    path = arguments.rhs or arguments.file
    with opened(path, arguments) as container:
        name = choose(container, arguments.rhs_name, dense_first=True)
        return read_rhs(container, name, n, rows), [(path, name)]


def _destination(
    arguments: argparse.Namespace, inputs: list[tuple[Path, str]], b: Array | None
) -> Destination | None:
    if arguments.output is None and arguments.output_name is None:
        return None
    path = arguments.output or arguments.file
    fallback = "binsparse" if arguments.output_name else "text"
    destination = Destination(
        path, arguments.output_name, fallback=fallback, overwrite=arguments.overwrite
    )
    if destination.path.exists():
        _check_only_a_solution_goes(arguments, destination, inputs, () if b is None else b.shape)
    check_room(destination)
    return destination


def _check_only_a_solution_goes(
    arguments: argparse.Namespace,
    destination: Destination,
    inputs: list[tuple[Path, str]],
    solution_shape: tuple[int, ...],
) -> None:
    """Even with --overwrite, refuse to replace a matrix, or an input under any of its names."""
    whole_file = destination.replaces_whole_file()
    remedy = "choose another --output or --output-name"
    replaced: dict[str, MatrixInfo | None] = {}
    parts = set()
    options = ReadOptions(decimal=".", header=False, index=False)
    # A file that holds no matrix at all is for --overwrite to decide.
    with (
        suppress(FileFormatError),
        closing(open_container(destination.path, options)) as file,
        reading(file.label),
    ):
        for name, sparse in file.contents().items():
            if whole_file or name == destination.name:
                replaced[name] = None if sparse else file.describe(name)
                parts |= file.footprint(name)
    for source, name in inputs:
        with opened(source, arguments) as container:
            footprint = container.footprint(name)
        in_same_file = whole_file and any(destination.is_in(path) for path, _ in footprint)
        if in_same_file or footprint & parts:
            raise ValueError(
                f"the solution would replace the input {_place(source, name)}; {remedy}"
            )
    for name, info in replaced.items():
        is_solution = info is not None and (are_vectors(info) or info.shape == solution_shape)
        if len(replaced) > 1 or not is_solution:
            raise ValueError(
                f"the solution would replace {_place(destination.path, name)}, which is no "
                f"earlier solution; {remedy}"
            )


def _place(path: Path, name: str) -> str:
    return str(path) if name == ROOT else f"{path}:{name}"


def _print_report(report: dict[str, Any]) -> None:
    def each(key: str, style: str = "") -> str:
        return ", ".join(format(item, style) for item in np.atleast_1d(report[key]).tolist())

    size = f"{shape_text(report['shape'])}, {report['nnz']:,} entries, {report['dtype']}"
    if report["ranks"] > 1:
        size += f", on {report['ranks']} ranks"
    rows = [
        ("matrix", _place(report["file"], report["name"])),
        ("size", size + ", streamed" * report["streamed"]),
        ("right-hand side", report["rhs"] or "A @ ones (give your own with --rhs)"),
        ("method", report["method"]),
        ("preconditioner", report["preconditioner"] or "none"),
        ("status", each("status")),
        ("iterations", each("iterations")),
        ("true residual", each("residual", ".2e")),
        ("time", f"{report['seconds']:.3g} s"),
    ]
    print_table([*rows, ("solution", report["output"])] if report["output"] else rows)
