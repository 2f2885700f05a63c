"""Describe the matrix in a file, or list the matrices if there are several."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparsekit.kernels.host import without_duplicates

from ..files import MatrixInfo, StreamedMatrix
from ..files._container import ROOT, Container
from ..files._detect import choose
from ..files._save import as_format
from ._input import add_input_arguments, load_or_stream, opened
from ._output import check_plot, plotting, print_json, print_table, printable, shape_text
from ._statistics import Statistics, symmetry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--list", action="store_true", help="only list the matrices and vectors")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="draw the pattern of entries")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier image")


def run(arguments: argparse.Namespace) -> int:
    check_plot(arguments, arguments.file)
    with opened(arguments.file, arguments) as container:
        unchosen = arguments.name is None and not arguments.plot
        if arguments.list or (unchosen and _holds_several(container)):
            _list(container, as_json=arguments.json)
            return 0
        name = choose(container, arguments.name)
        info = container.describe(name)
        matrix = load_or_stream(container, name, arguments.max_memory, progress=None)
        statistics, found_symmetry = _gather(matrix)

    if arguments.plot:
        with plotting(arguments) as axes:
            statistics.draw(axes)
            title = f"{printable(arguments.file.name)}: {statistics.nnz:,} entries"
            axes.set_title(title, parse_math=False)
    report = {"file": str(arguments.file), **asdict(statistics), **_header(name, info)}
    # An integer field in text may have had to widen.
    report |= {"dtype": str(matrix.dtype), "symmetry": found_symmetry}
    (print_json if arguments.json else _print_report)(report)
    return 0


def _holds_several(container: Container) -> bool:
    """Beside a main matrix, only sparse ones count."""
    names, contents = container.candidates(), container.contents()
    if main := container.main():
        return any(name != main and contents.get(name) for name in names)
    return len(names) > 1


def _gather(matrix: Any) -> tuple[Statistics, str | None]:
    """The counts, and the symmetry if the matrix is in memory or is not square."""
    if not isinstance(matrix, StreamedMatrix):
        entries = without_duplicates(as_format(matrix, "coo"))
        statistics = Statistics(entries.shape)
        statistics.add(entries)
        return statistics, symmetry(entries)
    by_columns = matrix.format == "csc"  # in the file's own order, this takes a single pass
    statistics = Statistics(matrix.shape, "column" if by_columns else "row")
    for rows, block in (matrix.T if by_columns else matrix).row_blocks():
        statistics.add(block.tocoo(copy=False), rows.start)
    return statistics, None if matrix.shape[0] == matrix.shape[1] else "none"


def _header(name: str, info: MatrixInfo) -> dict[str, Any]:
    return {"name": name, **vars(info), "dtype": str(info.dtype)}


def _list(container: Container, *, as_json: bool) -> None:
    infos = {name: container.describe(name) for name in container.contents()}
    if as_json:
        print_json({"file": container.label, "matrices": [*map(_header, infos, infos.values())]})
        return
    rows = [
        (name, shape_text(info.shape), f"{info.stored:,}", info.dtype, info.format, info.layout)
        for name, info in infos.items()
    ]
    print_table([("name", "shape", "stored", "type", "format", "layout"), *rows])
    print("\nPass --name to describe one.")


def _print_report(report: dict[str, Any]) -> None:
    symmetries = {None: "not checked while streaming", "pattern": "of the pattern only"}
    diagonal = f"{report['positive_diagonals']:,} positive, {report['zero_diagonals']:,} zero"
    entries = "{nnz:,} ({explicit_zeros:,} zero, {non_finite:,} NaN or inf)".format_map(report)
    lengths = "the longest has {longest:,}, {empty:,} are empty".format_map(report)
    rows = [
        ("file", report["file"]),
        ("name", "" if report["name"] == ROOT else report["name"]),
        ("stored as", f"{report['layout']}, {report['format']}"),
        ("shape", shape_text(report["shape"])),
        ("type", report["dtype"]),
        ("entries", entries),
        ("symmetry", symmetries.get(report["symmetry"], report["symmetry"])),
        ("diagonal", diagonal),
        ("bandwidth", "{:,} below, {:,} above".format(*report["bandwidth"])),
        (f"{report['axis']}s", lengths),
        ("Frobenius norm", f"{report['frobenius_norm']:.9g}"),
        ("metadata", json.dumps(report["metadata"]) if report["metadata"] else ""),
    ]
    print_table(row for row in rows if row[1])
