"""Write the tables of the README and the performance page, and the chart, from `results/`.

Save a suite with `python -m benchmarks NAME > benchmarks/results/MACHINE/NAME.md`, and then run
`python -m benchmarks.summary`.
"""

import re
from itertools import groupby, takewhile
from os.path import relpath
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
CHART = ROOT / "docs" / "speed.svg"


class Comparison(NamedTuple):
    """A line of a summary: the speed-ups in one column of a saved table."""

    work: str
    peer: str
    suite: str
    """The saved output, as MACHINE/NAME."""
    title: str
    """How the table's title begins."""
    column: int = -1
    rows: str = ""
    """A pattern that picks the rows, from those above the table's own mean."""

    @property
    def path(self) -> Path:
        return ROOT / "benchmarks" / "results" / f"{self.suite}.md"

    @property
    def hardware(self) -> str:
        if self.suite.startswith("gpu/"):
            return "An " + re.findall(r"NVIDIA (\w+)", self.path.read_text("utf-8"))[0]
        return self.path.parent.name.replace("-", " ")

    @property
    def speedups(self) -> list[float]:
        section = self.path.read_text("utf-8").split(f"\n## {self.title}")[1]
        lines = section.split("\n\n")[1].splitlines()[2:]
        rows = takewhile(lambda row: not row.startswith("| geometric mean"), lines)
        cells = (row.split("|")[1:-1][self.column] for row in rows if re.search(self.rows, row))
        # A peer that fails has no time to compare.
        return [float(cell.strip(" ×")) for cell in cells if "×" in cell]


C = Comparison
HEADLINES = [
    C("`sk.solve`, 17 engineering systems", "PARDISO", "2-cores/direct", "From a SciPy", 6),
    C('The same by `method="direct"`', "PARDISO", "2-cores/direct", "From a SciPy", 4),
    C("`sk.solve`, 4 diffusion problems", "hypre's BoomerAMG", "2-cores/solve", "No options, ag"),
    C("`sk.eigsh`, 10 modes", "SciPy's `eigsh`", "2-cores/eigen", "Eigen", rows="cantilever"),
    C("Hartree-Fock, fitted", "PySCF's `density_fit()`", "2-cores/chemistry", "Fitted RHF", 7),
    C("Single-cell PCA", "scanpy with dask", "2-cores/pipeline", "Pipe", 4, "whole.*dask"),
    C('`A.to("cpu") @ x`', "MKL", "2-cores/spmv", "CSR times a vector, float64"),
    C("`sk.solve`, 3 large meshes", "CuPy's CG with Jacobi", "gpu/solve_cuda", "No options"),
    C('`A.to("cuda") @ x`', "cuSPARSE", "gpu/cuda", "CSR SpMV", 4),
    C("Attention, with backward", "FlexAttention", "gpu/attention_cuda", "Block masks", -2),
]
OTHERS = [
    C("A `Solver` with new values", "PARDISO", "2-cores/direct", "A kept Solver", 3),
    C("A further solve", "PARDISO", "2-cores/direct", "A kept Solver"),
    C("`sk.solve`, 3 large meshes", "PyAMG", "2-cores/solve", "No options, to"),
    C("`sk.solve`, 21 small systems", "`spsolve`", "2-cores/collection", "Collection", 7),
    C("A step of CG", "SciPy", "2-cores/krylov", "CG per"),
    C("`sk.eigsh`, 3-D diffusion", "`lobpcg` with PyAMG", "2-cores/eigen", "Eigen", rows="3-D"),
    C("`sk.svds`", "scikit-learn's `PCA`", "2-cores/eigen", "Eigen", rows="components"),
    C("`sk.lstsq`", "`spsolve` on `AᵀA`", "2-cores/eigen", "Eigen", rows="normal equations"),
    C("`A @ x`", "MKL", "2-cores/spmv", "CSR times a vector, float64", -2),
    C("The same, into `out`", "MKL", "2-cores/spmv", "CSR times a vector, as", -2),
    C("`A @ x`, up to 10,000 rows", "SciPy", "2-cores/spmv", "Small", -2),
    C('`A.to("cpu")` × 32 columns', "MKL", "2-cores/spmm", "CSR times 32 columns, as"),
    C("Sparse × sparse", "SciPy", "2-cores/spgemm", "Sparse times sparse"),
    C("Hartree-Fock, exact", "PySCF in core", "2-cores/screening", "RHF against", 6),
    C("Its gradient", "PySCF", "2-cores/chemistry", "The RHF gradient", 3),
    C("Single-cell PCA", "scanpy in memory", "2-cores/pipeline", "Pipe", 4, "y in memory"),
    C("Saving and loading", "h5py, with no checks", "2-cores/files", "Files", 4, "(save|load) 10"),
    C("Streamed products", "h5py, reading only", "2-cores/files", "Files", 4, "streamed.*s \\| h"),
    C("CSC to CSR, streamed", "ours in memory", "2-cores/pipeline", "Pipe", 4, "CSC to"),
    C(
        "`A @ x`",
        "torch's MKL",
        "16-cores/spmv",
        "CSR times a vector, float64",
        -2,
    ),
    C('`A.to("cpu") @ x`', "torch's MKL", "16-cores/spmv", "CSR times a vector, f"),
    C("Factoring", "ours on 1 core", "16-cores/direct", "Factoring alone"),
    C("A solve on 8 ranks", "ours on 1 rank", "16-cores/distributed", "A whole default solve", 5),
    C("`sk.solve`, engineering systems", "CuPy's CG with Jacobi", "gpu/solve_cuda", "The same"),
    C("`sk.eigsh`", "CuPy's `lobpcg` with Jacobi", "gpu/eigen_cuda", "Eigen", rows="lobpcg"),
    C("`sk.lstsq`", "CuPy's `lsmr`", "gpu/eigen_cuda", "Eigen", rows="lsmr"),
    C('`A.to("cuda")` × 32 columns', "cuSPARSE", "gpu/cuda", "CSR SpMM", 4),
    C("Blocks × dense, bfloat16", "torch", "gpu/cuda", "BSR × dense", 7),
    C("The same, 5 to 90% full", "a dense product", "gpu/cuda", "BSR × dense", 8),
    C("Sparse × sparse, a new pattern", "CuPy", "gpu/spgemm", "Sparse times sparse on", -2),
    C("Attention, forward", "FlexAttention", "gpu/attention_cuda", "Block masks", 5),
    C("Fitted J and K", "ours on 16 cores", "gpu/chemistry", "Fitted J and K", 6),
]
SUMMARIES = {ROOT / "README.md": HEADLINES, ROOT / "docs" / "performance.md": HEADLINES + OTHERS}


def factor(speedup: float) -> str:
    """Two significant digits, which is all that holds from run to run."""
    return f"{float(f'{speedup:.2g}'):g}×" if speedup >= 9.95 else f"{speedup:#.2g}×"


def table(page: Path) -> str:
    """A page's summary in Markdown. Each figure links to the results that it comes from."""
    lines = ["| On | Work | Against | Speed-up | Range |", "|---|---|---|---|---|"]
    machines = list(dict.fromkeys(row.hardware for row in SUMMARIES[page]))
    rows = sorted(SUMMARIES[page], key=lambda row: machines.index(row.hardware))
    for hardware, group in groupby(rows, lambda row: row.hardware):
        for place, row in enumerate(group):
            speedups, link = row.speedups, Path(relpath(row.path, page.parent)).as_posix()
            mean = f"[{factor(geometric_mean(speedups))}]({link})"
            ends = f"{factor(min(speedups))} to {factor(max(speedups))}" * (len(speedups) > 1)
            lines.append(
                f"| {'' if place else hardware} | {row.work} | {row.peer} | {mean} | {ends} |"
            )
    return "\n".join(lines)


def chart() -> Figure:
    """A bar to each headline's geometric mean, and a dot for each of its problems."""
    figure = Figure(figsize=(9, 0.32 * len(HEADLINES) + 0.9), layout="constrained")
    axes, machines = figure.subplots(), list(dict.fromkeys(row.hardware for row in HEADLINES))
    bars = {}
    for place, row in enumerate(HEADLINES):
        mean, colour = geometric_mean(row.speedups), f"C{machines.index(row.hardware)}"
        bars[row.hardware] = axes.barh(place, mean - 1, left=1, color=colour, alpha=0.6)
        axes.plot(row.speedups, [place] * len(row.speedups), "k.", markersize=3)
        axes.text(1.01, place, factor(mean), va="center", transform=axes.get_yaxis_transform())
    labels = [f"{row.work}, against {row.peer}".replace("`", "") for row in HEADLINES]
    axes.set_yticks(range(len(labels)), labels)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the peer; a dot for each problem", ymargin=0.02)
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), frameon=False, loc="outside upper right", ncols=3)
    return figure


def main() -> None:
    for page in SUMMARIES:
        text = page.read_text("utf-8")
        fresh = re.sub(r"\| On \| Work \|.*?(?=\n\n)", table(page), text, flags=re.DOTALL)
        page.write_text(fresh, "utf-8")
    # Text stays text, and the file changes only when the results do.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sparsekit"}):
        chart().savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
