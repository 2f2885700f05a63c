"""Step the heat equation through time with one `Solver`, which is set up once.

    python examples/heat_steps.py [POINTS]

A square plate cools from one sine wave, so the exact answer is known. It needs scikit-fem.
"""

import sys

import numpy as np
import skfem
from skfem.models.poisson import laplace, mass

import sparsekit as sk

STAGES = [(0.001, 10), (0.004, 10)]  # the time step, and how many to take


def main(points=200):
    axis = np.linspace(0, 1, points)
    basis = skfem.Basis(skfem.MeshTri.init_tensor(axis, axis), skfem.ElementTriP1())
    inside = basis.complement_dofs(basis.get_dofs())
    M, K = (sk.from_scipy(form.assemble(basis))[inside][:, inside] for form in (mass, laplace))
    wave = np.sin(np.pi * basis.doflocs[:, inside]).prod(axis=0)

    solver = sk.Solver(M + K, preconditioner="amg")
    u, time = wave, 0.0
    for step, count in STAGES:
        # Crank-Nicolson. A new step changes the values alone, so the analysis is kept.
        solver.update(M + step / 2 * K)
        explicit = M - step / 2 * K
        for _ in range(count):
            result = solver.solve(explicit @ u, x0=u)
            u, time = result.x, time + step
        error = np.abs(u - np.exp(-2 * np.pi**2 * time) * wave).max()
        print(
            f"t = {time:.2f}: error {error:.1e}; the last step took {result.iterations} iterations"
        )
    return u


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
