"""From a file of counts to a file with principal components, holding little of either in memory.

    python examples/file_pipeline.py [COUNTS.h5ad [OUTPUT.h5ad [PLOT.png]]]

scanpy can go on from the output, by default pca.h5ad. Without arguments it makes up the counts of
five kinds of cell, and keeps only the plot.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import sparsekit as sk


def pipeline(counts, target: Path, n_genes: int = 2000, k: int = 50) -> None:
    """Drop poor cells, scale the rest to one depth, and find components of the variable genes."""
    cells = counts.select(rows=(kept := counts.count_nonzero(axis=1) >= 200))
    scaled = cells.scale(rows=1e4 / counts.sum(axis=1)[kept]).astype("float32")
    dispersion = scaled.var(axis=0) / scaled.mean(axis=0).clip(1e-12)
    X = scaled.select(columns=np.sort(dispersion.argsort()[-n_genes:])).log1p()
    U, s, Vh = sk.svds(X, k, center=True)
    U *= s
    sk.save(target, X, obsm={"X_pca": U}, varm={"PCs": Vh.T})


def simulate(path: Path, cells: int = 10_000, genes: int = 5000, kinds: int = 5) -> None:
    """A cell draws its reads from the genes of its kind, of which a few are far more active."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(0, 1.5, genes) * np.where(rng.random((kinds, genes)) < 0.02, 20, 1)
    pools = np.array([rng.choice(genes, 1 << 16, p=rate / rate.sum()) for rate in rates], np.int32)
    with sk.writer(path, genes, np.float32, checksum=False) as counts:
        for start in range(0, cells, 1000):
            depths = rng.lognormal(6.6, 0.6, min(1000, cells - start)).astype(int)
            kind = rng.integers(kinds, size=len(depths)).repeat(depths)
            reads = pools[kind, rng.integers(1 << 16, size=len(kind))]
            entries = np.ones(len(reads), np.float32), reads, np.r_[0, depths.cumsum()]
            counts.append(sp.csr_array(entries, shape=(len(depths), genes)))


def plot(result: Path, image: Path) -> None:
    from matplotlib.figure import Figure

    scores = sk.load(result, "obsm/X_pca")
    figure = Figure(figsize=(9, 4), layout="constrained")
    cells, spectrum = figure.subplots(1, 2)
    cells.scatter(*scores[:: 1 + len(scores) // 50_000, :2].T, s=2, linewidths=0)
    cells.set(xlabel="component 1", ylabel="component 2", title=f"{len(scores):,} cells")
    spectrum.semilogy(np.arange(scores.shape[1]) + 1, scores.var(axis=0, ddof=1), "o", ms=3)
    spectrum.set(xlabel="component", ylabel="variance")
    figure.savefig(image, dpi=150)


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path("." if arguments else folder, "pca.h5ad")
        defaults = [Path(folder, "counts.h5ad"), output, Path("components.png")]
        source, target, image = *map(Path, arguments), *defaults[len(arguments) :]
        if not arguments:
            simulate(source)
        with sk.open(source, max_memory=64) as counts:  # megabytes, however large the file is
            pipeline(counts, target)
        plot(target, image)
    if arguments:
        print(f"saved the components in {target}")
    print(f"drew the components in {image}")


if __name__ == "__main__":
    main(sys.argv[1:])
