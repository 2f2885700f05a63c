"""Solve a finite-element problem with SciPy and with sparsekit, and plot the answer and the times.

python examples/demo.py [POINTS ALONG AN EDGE] [PICTURE]
"""

import sys
import time

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import skfem
from matplotlib.figure import Figure
from skfem.helpers import dot, grad

import sparsekit as sk


@skfem.BilinearForm
def conduction(u, v, w):
    conductivity = 1 + 99 * (np.sin(9 * w.x[0]) * np.sin(7 * w.x[1])) ** 2
    return conductivity * dot(grad(u), grad(v))


@skfem.LinearForm
def heating(v, w):
    return v


def assemble(points):
    """Steady heat flow in a plate of uneven conductivity, whose edge is held at zero."""
    axis = np.linspace(0, 1, points)
    basis = skfem.Basis(skfem.MeshTri.init_tensor(axis, axis), skfem.ElementTriP1())
    return skfem.condense(
        conduction.assemble(basis), heating.assemble(basis), D=basis.get_dofs(), expand=False
    )


def scipy_cg(A, b):
    x, _ = scipy.sparse.linalg.cg(A, b, rtol=1e-8, M=scipy.sparse.diags_array(1 / A.diagonal()))
    return x


def plot(temperatures, seconds, picture):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    plate, bars = figure.subplots(1, 2)
    figure.colorbar(plate.imshow(temperatures, extent=(0, 1, 0, 1), origin="lower", cmap="inferno"))
    plate.set_title("Temperature")
    bars.bar_label(bars.barh(list(seconds), list(seconds.values())), fmt="%.2f", padding=3)
    bars.set(title=f"Seconds for {temperatures.size:,} unknowns", xmargin=0.15)
    bars.invert_yaxis()
    figure.savefig(picture)


def main(points=500, picture="demo.png"):
    points = int(points)
    A, b = assemble(points)
    print(f"Heat conduction: {len(b):,} unknowns, {sk.get_num_threads()} threads")
    print("Compiling the kernels, unless they are cached ...", flush=True)
    temperatures = sk.solve(A, b).x.reshape(points - 2, points - 2).T
    solvers = {
        "sparsekit, no options": lambda A, b: sk.solve(A, b).x,
        "SciPy, spsolve": scipy.sparse.linalg.spsolve,
        "SciPy, CG with Jacobi": scipy_cg,
    }
    seconds = {}
    for name, solve in solvers.items():
        start = time.perf_counter()
        x = solve(A, b)
        seconds[name] = time.perf_counter() - start
        residual = np.linalg.norm(b - A @ x) / np.linalg.norm(b)
        print(f"{name:<24}{seconds[name]:6.2f} s   true residual {residual:.1e}")
    plot(temperatures, seconds, picture)
    print(f"The plot is in {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
