"""Scan one O-H bond of water with screened integrals, and find its length at rest.

    python examples/bond_scan.py

The scanner rebuilds the integrals for each geometry. It needs PySCF, the `chem` extra.
"""

import numpy as np
from pyscf import gto, scf

from sparsekit import screening

LENGTHS = np.linspace(0.90, 1.00, 5)  # ångström


def water(length):
    return gto.M(atom=f"O; H 1 {length}; H 1 0.95 2 111.5", basis="6-31g", verbose=0)


def main():
    scanner = screening.accelerate(scf.RHF(water(LENGTHS[0]))).as_scanner()
    energies = []
    for length in LENGTHS:
        energies.append(scanner(water(length)))
        if not scanner.converged:
            raise SystemExit(f"the SCF has not converged at {length:.3f} Å")
        print(f"{length:.3f} Å: {energies[-1]:.9f} hartree")
    turning_points = np.polynomial.Polynomial.fit(LENGTHS, energies, 3).deriv().roots()
    print(f"lowest at {turning_points.real.min():.4f} Å")
    return energies


if __name__ == "__main__":
    main()
