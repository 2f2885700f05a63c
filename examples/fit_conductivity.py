"""Recover a plate's conductivity from its temperatures, by differentiating through `solve`.

    python examples/fit_conductivity.py

The plate has 3 × 3 patches, each of its own material. It needs scikit-fem and torch.
"""

import numpy as np
import skfem
import torch
from skfem.models.poisson import laplace, unit_load

import sparsekit as sk

SIDE = 3


def assemble(points=31):
    """The matrix's pattern, its values for each patch alone at conductivity 1, and the heating."""
    axis = np.linspace(0, 1, points)
    mesh = skfem.MeshTri.init_tensor(axis, axis)
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    inside = basis.complement_dofs(basis.get_dofs())
    across, up = (SIDE * mesh.p[:, mesh.t].mean(axis=1)).astype(int)
    patches = (basis.with_elements(np.flatnonzero(across * SIDE + up == p)) for p in range(SIDE**2))
    parts = [sk.from_scipy(laplace.assemble(patch))[inside][:, inside] for patch in patches]
    pattern = sum(map(abs, parts))
    values = np.stack([part[pattern.tocoo().coords] for part in parts])
    return pattern.to("cpu"), torch.tensor(values), torch.tensor(unit_load.assemble(basis)[inside])


def main():
    pattern, values, heating = assemble()

    def temperature(conductivity):
        return sk.solve(pattern.with_values(conductivity @ values), heating).x

    truth = torch.tensor(np.random.default_rng(0).uniform(0.5, 5, SIDE**2))
    measured = temperature(truth)

    # Fitting logarithms keeps the conductivities positive.
    logarithms = torch.zeros_like(truth, requires_grad=True)
    optimiser = torch.optim.LBFGS([logarithms], max_iter=100, line_search_fn="strong_wolfe")

    def misfit():
        optimiser.zero_grad()
        loss = (temperature(logarithms.exp()) / measured - 1).square().sum()
        loss.backward()  # One more solve, however many coefficients there are.
        return loss

    optimiser.step(misfit)
    fitted = logarithms.detach().exp()
    for found, true in zip(fitted, truth, strict=True):
        print(f"fitted {found:.4f}, true {true:.4f}")
    return fitted, truth


if __name__ == "__main__":
    main()
