"""Loading, saving and streaming, against raw h5py, anndata and SciPy.

The files go to the temporary folder (set TMPDIR to choose the disk), and are read back from the
page cache, where a slow disk cannot hide any overhead. h5py's files are contiguous and have no
checksums; ours are as the default call writes them.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import scipy.io
import scipy.sparse

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, race, ratio, seconds

ROW_LENGTH = 50
ARRAYS = {"values": "data", "indices_1": "indices", "pointers_to_1": "indptr"}


def run() -> None:
    table = Table("Files", "work", "peer", "peer's time", "sparsekit", "speed-up", "remark")
    with tempfile.TemporaryDirectory() as name:
        for measure in (hdf5, streaming, compressed_anndata, matrix_market):
            measure(table, Path(name))


def hdf5(table: Table, folder: Path) -> None:
    S, ours, raw = _banded(10**8), folder / "ours.h5", folder / "raw.h5"

    def save_raw() -> Path:
        with h5py.File(raw, "w") as file:
            for key, attribute in ARRAYS.items():
                file[key] = getattr(S, attribute)
        with raw.open("rb+") as written:
            os.fsync(written.fileno())
        return raw

    def save() -> Path:
        ours.unlink(missing_ok=True)  # as mode "w" discards the peer's file
        sk.save(ours, S)
        return ours

    def load_raw(path: Path = raw) -> list[Any]:
        with h5py.File(path) as file:
            return [file[key][:] for key in ARRAYS]

    times = race({"peer": save_raw, "ours": save}, lambda path: _check_equal(load_raw(path), S))
    _report(table, "save 10⁸ entries", "h5py and fsync", times)
    times = race({"peer": load_raw, "ours": lambda: sk.load(ours)}, lambda A: _check_equal(A, S))
    _report(table, "load 10⁸ entries", "h5py", times)
    raw.unlink()
    ours.unlink()


def streaming(table: Table, folder: Path) -> None:
    S, path, raw = _banded(10**8), folder / "streamed.h5", folder / "raw.h5"
    sk.save(raw, S, checksum=False)
    sk.save(path, S)
    _stream(table, path, raw, S, "", {"F @ x": False, "F.T @ y": True})
    _stream(table, raw, raw, S, ", `checksum=False`", {"F @ x": False})


def _stream(
    table: Table, path: Path, raw: Path, S: Any, storage: str, products: dict[str, bool]
) -> None:
    """Time `products`, each transposed or not, on `path`, which holds `S`, and then remove it."""
    budget, x = path.stat().st_size / 10 / 1e6, np.random.default_rng(1).random(S.shape[1])
    sk.save(small := path.with_name("small.h5"), _banded(10**6), overwrite=True)

    # Without a chunk cache, HDF5 reads straight into the buffer.
    with h5py.File(raw, rdcc_nbytes=0) as file, sk.open(path, max_memory=budget) as F:
        buffers = {key: _buffer_for(file[key]) for key in ARRAYS}

        def read_raw() -> None:
            """As fast as h5py goes: into buffers that stay in the cache, computing nothing."""
            for key, buffer in buffers.items():
                dataset = file[key]
                for start in range(0, len(dataset), len(buffer)):
                    part = buffer[: len(dataset) - start]
                    dataset.read_direct(part, np.s_[start : start + len(part)])

        for work, transposed in products.items():
            streamed, matrix = (F.T, S.T) if transposed else (F, S)
            close_to(matrix @ x, 1e-13)(streamed @ x)
            times = race({"peer": read_raw, "ours": lambda streamed=streamed: streamed @ x})
            multiply = partial(_multiply, budget=budget, transposed=transposed)
            growth, rate = (
                in_new_process(multiply, small, path)[1],
                path.stat().st_size / times["ours"],
            )
            remark = (
                f"{rate / 1e9:.1f} GB/s; grows {growth:.0f} MB, {2 * x.nbytes / 1e6:.0f} of them "
                f"vectors, with a budget of {budget:.0f} MB"
            )
            title = f"streamed `{work}`, 10⁸ entries{storage}"
            _report(table, title, "h5py, reading only", times, remark)
    path.unlink()


def compressed_anndata(table: Table, folder: Path) -> None:
    S, path = _banded(2 * 10**7), folder / "counts.h5ad"
    S.data = np.random.default_rng(2).geometric(0.4, S.nnz).astype(np.float32)
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(file, "X", S, dataset_kwargs={"compression": "gzip"})

    def read_peer() -> Any:
        with h5py.File(path) as file:
            return anndata.io.read_elem(file["X"])

    times = race({"peer": read_peer, "ours": lambda: sk.load(path)}, lambda A: _check_equal(A, S))
    _report(table, "load gzip AnnData, 2·10⁷ entries", "anndata", times)


def matrix_market(table: Table, folder: Path) -> None:
    S, path = _banded(10**7), folder / "clean.mtx"
    scipy.io.mmwrite(path, S)
    contenders = {
        "peer": lambda: scipy.io.mmread(path, spmatrix=False),
        "ours": lambda: sk.load(path),
    }
    times = race(contenders, lambda A: _check_equal(A.tocsr(), S))
    _report(table, "load Matrix Market, 10⁷ entries", "`scipy.io.mmread`", times)


def _banded(entries: int) -> Any:
    """A square matrix with random values at random places near its diagonal."""
    rng, n, widest_step = np.random.default_rng(0), entries // ROW_LENGTH, 100
    indices = rng.integers(1, widest_step, (n, ROW_LENGTH), np.int32)
    indices[:, 0] += np.linspace(0, n - ROW_LENGTH * widest_step, n, dtype=np.int32)
    np.cumsum(indices, axis=1, out=indices)
    pointers = np.arange(0, entries + 1, ROW_LENGTH, dtype=np.int32)
    return scipy.sparse.csr_array((rng.random(entries), indices.ravel(), pointers), shape=(n, n))


def _buffer_for(dataset: Any) -> Any:
    """Half a page away from the file's bytes: some CPUs copy several times slower if just ahead."""
    room = np.empty((1 << 20) + 4096, dataset.dtype)
    offset = dataset.id.get_offset()
    skip = (offset + 2048 - room.ctypes.data) % 4096 // room.itemsize
    return room[skip : skip + (1 << 20)]


def _check_equal(result: Any, S: Any) -> None:
    parts = ARRAYS.values()
    arrays = result if isinstance(result, list) else [getattr(result, part) for part in parts]
    if not all(map(np.array_equal, arrays, (getattr(S, part) for part in parts))):
        raise AssertionError("a matrix did not come back as it was written")


def _multiply(path: Path, budget: float, transposed: bool) -> Any:
    with sk.open(path, max_memory=budget) as F:
        return (F.T if transposed else F) @ np.ones(F.shape[0])


def in_new_process(work: Callable[[Path], Any], small: Path, path: Path) -> tuple[float, float]:
    """The seconds that `work` takes on `path`, and the megabytes that it adds to the peak size.

    The process first works on a `small` file, which loads the libraries and the kernels.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_growth, work, small, path).result()


def _growth(work: Callable[[Path], Any], small: Path, path: Path) -> tuple[float, float]:
    work(small)
    if not (status := Path("/proc/self/status")).exists():
        return seconds(partial(work, path)), np.nan

    def megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+) kB", status.read_text())[0]) * 1024 / 1e6

    gc.collect()
    with suppress(AttributeError):  # glibc would keep what was freed, and so hide its reuse
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    return seconds(partial(work, path)), megabytes("VmHWM") - before


def _report(table: Table, work: str, peer: str, times: dict[str, float], remark: str = "") -> None:
    speedup = ratio(times["peer"] / times["ours"])
    table.add(work, peer, duration(times["peer"]), duration(times["ours"]), speedup, remark)
