"""Assemble a finite-element problem with scikit-fem, and solve it with SciPy and with sparsekit."""

import sys
import time

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import skfem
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


def scipy_cg(S, b):
    x, _ = scipy.sparse.linalg.cg(S, b, rtol=1e-8, M=scipy.sparse.diags_array(1 / S.diagonal()))
    return x


def same_method(S, b):
    return sk.solve(sk.from_scipy(S), b, method="cg", preconditioner="jacobi").x


def no_options(S, b):
    return sk.solve(sk.from_scipy(S), b).x


def main(points=500):
    S, b = assemble(points)
    print(f"Heat conduction: {len(b):,} unknowns, {sk.get_num_threads()} threads")
    print("Compiling the kernels, unless they are cached ...", flush=True)
    no_options(S, b)
    solvers = {
        "sparsekit, no options": no_options,
        "sparsekit, CG with Jacobi": same_method,
        "SciPy, CG with Jacobi": scipy_cg,
    }
    for name, solve in solvers.items():
        start = time.perf_counter()
        x = solve(S, b)
        seconds = time.perf_counter() - start
        residual = np.linalg.norm(b - S @ x) / np.linalg.norm(b)
        print(f"{name:<28}{seconds:6.2f} s   true residual {residual:.1e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
