"""From one HDF5 file to another, a block at a time: filter cells, normalise, find two components.

    python examples/file_pipeline.py [COUNTS.h5ad [OUTPUT.h5ad]]

Without arguments it makes up a table of counts, in which half of the cells express other genes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import svds

import sparsekit as sk

BUDGET = 16  # megabytes, however large the file is


def simulate(path: Path, cells: int = 20_000, genes: int = 500) -> None:
    rng = np.random.default_rng(0)
    profiles = rng.gamma(0.3, 0.5, (2, genes))
    with sk.writer(path, genes, np.int32, compression="lzf") as counts:
        for _ in range(cells // 1000):
            depth = rng.lognormal(0, 0.8, (1000, 1))
            counts.append(rng.poisson(depth * profiles[rng.integers(2, size=1000)]))


def normalise(source: Path, target: Path) -> None:
    """Drop the shallowest tenth of the cells, scale the rest to one depth, and take logarithms."""
    with sk.open(source, "X", max_memory=BUDGET) as counts:
        depth = counts @ np.ones(counts.shape[1])
        kept = depth > np.quantile(depth, 0.1)
        notes = {"source": source.name, "cells_dropped": int((~kept).sum())}
        with sk.writer(target, counts.shape[1], np.float32, metadata=notes) as out:
            for rows, block in counts.row_blocks():
                scale = sp.diags_array(1e4 / depth[rows][kept[rows]])
                out.append((scale @ block[kept[rows]]).log1p().astype(np.float32))
    print(f"kept {out.shape[0]:,} of {counts.shape[0]:,} cells, {out.nnz:,} entries")


def embed(path: Path) -> None:
    """SciPy's SVD needs only products, so the matrix stays on disk."""
    with sk.open(path, "X", max_memory=BUDGET) as X:
        left, values, _ = svds(X, k=2, rng=0)
    sk.save(path, (left * values)[:, ::-1], "obsm/X_svd")
    print(f"singular values {values[1]:.1f} and {values[0]:.1f}, saved as obsm/X_svd")


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        defaults = [Path(folder, "counts.h5ad"), Path(folder, "normalised.h5ad")]
        source, target = *map(Path, arguments), *defaults[len(arguments) :]
        if not arguments:
            simulate(source)
        normalise(source, target)
        embed(target)


if __name__ == "__main__":
    main(sys.argv[1:])
