"""From counts to principal components on disk, against scanpy with dask and in memory.

The file is eight times the budget and in the page cache, with no checksums, as anndata writes it.
Set SPARSEKIT_CELLS for another size, and TMPDIR to choose the disk.
"""

import inspect
import os
import runpy
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np

import sparsekit as sk
from benchmarks.files import in_new_process
from benchmarks.harness import Table, close_to, duration, race, ratio
from sparsekit.files._streaming.lines import Lines

CELLS, GENES, KINDS = int(os.environ.get("SPARSEKIT_CELLS", 100_000)), 20_000, 60
BUDGET = 60
CHUNK = 10_000  # cells in each of dask's blocks


def run() -> None:
    if not (find_spec("scanpy") and find_spec("dask")):
        print("\nThe pipeline benchmark needs scanpy and dask: pip install 'sparsekit[bench]'")
        return
    with tempfile.TemporaryDirectory() as name:
        source, small = Path(name, "counts.h5ad"), Path(name, "small.h5ad")
        _example("simulate")(source, CELLS, GENES, KINDS)
        _example("simulate")(small, 1000, GENES, KINDS)
        entries = sk.list_matrices(source)["X"].stored
        title = f"Pipelines: {CELLS:,} × {GENES:,}, {entries:.1e} entries, budget {BUDGET} MB"
        table = Table(title, "work", "peer", "peer's time", "sparsekit", "speed-up", "remark")
        reductions(table, source)
        whole(table, source, small)
        components(table, source, small)
        transposition(table, source)


def reductions(table: Table, source: Path) -> None:
    S, x = sk.load(source).astype(float), np.ones(GENES, np.float32)
    with sk.open(source, max_memory=BUDGET) as F:

        def all_four() -> list[Any]:
            fresh = F.select()  # which has no results to recall
            return [fresh.sum(1), fresh.count_nonzero(1), fresh.mean(0), fresh.var(0)]

        exact = S.sum(1), np.diff(S.indptr), S.mean(0), S.power(2).mean(0) - S.mean(0) ** 2
        for found, expected in zip(all_four(), exact, strict=True):
            close_to(expected, 1e-12)(found)
        times = race({"peer": lambda: F @ x, "ours": all_four})
        remark = f"{times['ours'] / times['peer']:.1f} products; {_passes(all_four, source)}"
    work = "sums and counts by row, means and variances by column"
    _report(table, work, "one streamed `F @ x`", times["peer"], times["ours"], remark)


def whole(table: Table, source: Path, small: Path) -> None:
    """One run of each, since a peer's takes half a minute."""
    time, growth = in_new_process(_ours, small, source)
    genes, scores = _result(source.with_name("ours.h5ad"))
    lines = len(inspect.getsource(_example("pipeline")).split('"""')[-1].strip().splitlines()) + 1
    for peer, lazy in ("scanpy with dask", True), ("scanpy in memory", False):
        theirs, their_growth = in_new_process(partial(_scanpy, lazy=lazy), small, source)
        their_genes, their_scores = _result(source.with_name("scanpy.h5ad"))
        if not np.array_equal(genes, their_genes):
            raise AssertionError("the pipelines chose other genes")
        remark = f"memory grows {growth:.0f} MB against {their_growth:.0f}"
        remark += f"; scores within {_compare(their_scores, scores):.0e}"
        _report(table, f"the whole pipeline, in {lines} lines", peer, theirs, time, remark)

    longer, more = in_new_process(partial(_ours, copies=10), small, source)
    remark = f"memory grows {more:.0f} MB; the scores take {10 * scores.nbytes / 1e6:.0f}"
    _report(table, "the same, on the file ten times over", "10 × ours", 10 * time, longer, remark)


def components(table: Table, source: Path, small: Path) -> None:
    import anndata
    import scanpy

    _scanpy(small)  # compiles
    with sk.open(_ours(source)) as result:
        columns = result.column_labels.astype(int)
    with sk.open(source, max_memory=BUDGET) as F, h5py.File(source) as file:

        def ours() -> Any:
            U, s, _ = sk.svds(F.select(columns=columns).log1p(), 50, center=True)
            return U * s

        def peer() -> Any:
            cells = anndata.AnnData(_lazy(file)[:, columns])
            scanpy.pp.log1p(cells)
            cells.X = cells.X.persist()
            scanpy.pp.pca(cells, 50)
            return cells.obsm["X_pca"].compute()

        remark, scores = _passes(ours, source), []
        ways = {"peer": lambda: scores.append(peer()), "ours": lambda: scores.append(ours())}
        times = race(ways, rounds=1, warm_up=False)
        remark += f"; scores within {_compare(scores[0], scores[-1]):.0e}"
    work = "50 components of 2,000 columns"
    _report(table, work, "scanpy with dask", times["peer"], times["ours"], remark)


def transposition(table: Table, source: Path) -> None:
    S, by_columns, target = sk.load(source), source.with_name("csc.h5"), source.with_name("csr.h5")
    sk.save(by_columns, S.tocsc())

    def convert(streamed: bool) -> None:
        target.unlink(missing_ok=True)
        with sk.open(by_columns, max_memory=BUDGET) as F:
            sk.save(target, F if streamed else sk.load(by_columns), sparse_format="csr")

    def check(_: None) -> None:
        if (found := sk.load(target)).format != "csr" or (found != S).nnz:
            raise AssertionError("the matrix has changed")

    ways = {"peer": partial(convert, False), "ours": partial(convert, True)}
    times = race(ways, check, rounds=3)
    remark = f"{_passes(ways['ours'], source)}, and one over a temporary file"
    _report(table, "CSC to CSR", "load, `tocsr`, save", times["peer"], times["ours"], remark)


def _ours(source: Path, copies: int = 1) -> Path:
    (target := source.with_name("ours.h5ad")).unlink(missing_ok=True)
    with sk.open(source, max_memory=BUDGET) as F:
        _example("pipeline")(sk.concatenate([F] * copies) if copies > 1 else F, target)
    return target


def _scanpy(source: Path, lazy: bool = True) -> Path:
    """With one bin, scanpy's variable genes are those of the largest variance over mean."""
    import anndata
    import scanpy

    with h5py.File(source) as file, warnings.catch_warnings(action="ignore"):
        read = anndata.io.read_elem
        X = _lazy(file) if lazy else read(file["X"])
        cells = anndata.AnnData(X, read(file["obs"]), read(file["var"]))
        del X
        scanpy.pp.filter_cells(cells, min_genes=200)
        scanpy.pp.normalize_total(cells, target_sum=1e4)
        scanpy.pp.log1p(cells)
        scanpy.pp.highly_variable_genes(cells, n_top_genes=2000, n_bins=1, subset=True)
        if lazy:
            cells.X = cells.X.persist()  # or each use would read the whole file again
        scanpy.pp.pca(cells, 50)
        cells.write_h5ad(target := source.with_name("scanpy.h5ad"))
    return target


def _lazy(file: Any) -> Any:
    import anndata

    return anndata.experimental.read_elem_lazy(file["X"], chunks=(CHUNK, -1))


def _result(path: Path) -> tuple[Any, Any]:
    with sk.open(path) as F:
        return F.column_labels, sk.load(path, "obsm/X_pca")


def _compare(expected: Any, found: Any) -> float:
    """scanpy sums in single precision, which turns components whose variances are close."""
    found = found * np.sign((found * expected).sum(0))
    close_to(expected, 1e-2)(found)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@cache
def _example(name: str) -> Any:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "file_pipeline.py"))[name]


def _passes(work: Callable[[], Any], source: Path) -> str:
    """How many times the entries of `source` are read."""
    entries, read = [], Lines.read

    def counted(*arguments: Any) -> Any:
        entries.append(len((block := read(*arguments)).values))
        return block

    with mock.patch.object(Lines, "read", counted):
        work()
    return f"{round(sum(entries) / sk.list_matrices(source)['X'].stored)} passes"


def _report(table: Table, work: str, peer: str, theirs: float, ours: float, remark: str) -> None:
    table.add(work, peer, duration(theirs), duration(ours), ratio(theirs / ours), remark)
