"""Cell Ranger's folder: a Matrix Market file, with a list of its rows and one of its columns."""

import csv
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from .._assemble import Array
from .._container import ROOT
from .._errors import reading
from .._labels import Labels, Table, as_text
from .._matrix_market.reader import MatrixMarketFile
from .._text import excerpt, open_text

_FEATURE_KEYS = ("gene_ids", None, "feature_types", "chromosome", "start", "end")


class CellRangerFolder(MatrixMarketFile):
    def labels(self, name: str) -> tuple[Labels, ...]:
        (m, *_, n), found = self.describe(ROOT).shape, self._beside
        rows, columns = Labels(m), Labels(n, are_samples=True)
        if path := found("features") or found("genes"):
            rows = Labels(m, partial(_names, path, m, 1), partial(_table, path, m), (path.name,))
        if path := found("barcodes"):
            columns = replace(columns, read_names=partial(_names, path, n, 0), origin=(path.name,))
        return rows, columns

    def besides(self, name: str, kept: Collection[str]) -> list[str]:
        return [path for each in self.labels(name) for path in each.origin if path not in kept]

    def _beside(self, kind: str) -> Path | None:
        prefix = self.path.name.rpartition("matrix.mtx")[0]
        paths = (self.path.with_name(f"{prefix}{kind}.tsv{end}") for end in (".gz", ""))
        return next(filter(Path.is_file, paths), None)


def _columns(path: Path, size: int) -> list[Array]:
    with reading(str(path)), open_text(path) as lines:
        rows = [row for row in csv.reader(lines, "excel-tab") if "".join(row).strip(" \x1a")]
        if len(rows) != size:
            raise ValueError(f"there are {len(rows):,} lines; expected {size:,}, as in the matrix")
        if len({*map(len, rows)}) > 1:
            raise ValueError("the lines differ in their number of tabs; expected them to agree")
        if rows and {",", ";"} & {*rows[0][0]}:
            raise ValueError(f"the first line starts {excerpt(rows[0][0])}; expected tabs in it")
    columns = [[*map(str.strip, column)] for column in zip(*rows, strict=True)]
    return [as_text(column) for column in columns if any(column)] or [as_text([])]


def _names(path: Path, size: int, column: int) -> Array:
    return _columns(path, size)[: column + 1][-1]


def _table(path: Path, size: int) -> Table:
    columns = zip(_FEATURE_KEYS, _columns(path, size), strict=False)
    return Table({key: column for key, column in columns if key}, [])
