"""Screened gradients against PySCF's own, at the same orbitals."""

import numpy as np
import pytest
from pyscf import dft, grad, lib, qmmm, scf

import sparsekit as sk
from sparsekit import screening
from tests.screening.molecules import BENT, KINDS, molecule, water


def accelerated(plain, **options):
    if "grids" in vars(plain):
        plain.grids.atom_grid = (20, 50)
    return screening.accelerate(plain, **options).run(max_cycle=3)


def assert_gradient(mf, tolerance, ask=lambda mf: mf.nuc_grad_method().kernel()):
    """It is PySCF's, without PySCF's derivative integrals."""
    expected = ask(mf.undo_screening())
    with lib.temporary_env(grad.rhf, get_jk=None, get_j=None, get_k=None):
        np.testing.assert_allclose(ask(mf), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_basis(kind):
    assert_gradient(accelerated(scf.RHF(molecule(kind))), 1e-8)


METHODS = {
    "UHF": lambda: scf.UHF(water(charge=1, spin=1)),
    "ROHF": lambda: scf.ROHF(water(charge=1, spin=1)),
    "symmetry": lambda: scf.RHF(water(symmetry=True)),
    "PBE": lambda: dft.RKS(water(), xc="pbe"),
    "PBE after a tuned functional": lambda: dft.RKS(water(), xc="pbe").set(omega=0.2),
    "B3LYP": lambda: dft.ROKS(water(charge=1, spin=1), xc="b3lyp"),
    "CAM-B3LYP": lambda: dft.UKS(water(charge=1, spin=1), xc="camb3lyp"),
    "HSE06": lambda: dft.RKS(water(), xc="hse06"),
    "LC-wPBE": lambda: dft.RKS(water(), xc="lc_wpbe").set(omega=0.2),
    "sfx2c1e": lambda: scf.RHF(water()).sfx2c1e(),
    "solvent": lambda: scf.RHF(water()).PCM(),
    "point charges": lambda: qmmm.mm_charge(scf.RHF(water()), [[2.0, 1.0, 0.0]], [0.5]),
    "newton": lambda: scf.RHF(water()).newton(),
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method(method):
    assert_gradient(accelerated(METHODS[method]()), 1e-9)


def test_the_other_ways_to_ask():
    mf = accelerated(dft.RKS(water(), xc="pbe0"))
    assert_gradient(mf, 1e-9, lambda mf: mf.Gradients().kernel(atmlst=[2, 0]))
    assert_gradient(mf, 1e-9, lambda mf: mf.Gradients().set(grid_response=True).kernel())
    assert_gradient(mf, 1e-8, lambda mf: mf.Gradients().as_scanner()(BENT)[1])
    assert_gradient(accelerated(scf.RHF(water())).PCM().run(), 1e-9)


def test_the_error_follows_the_threshold():
    expected = (plain := scf.RHF(molecule()).run()).nuc_grad_method().kernel()
    for threshold in 1e-4, 1e-8:
        found = screening.accelerate(plain, threshold).nuc_grad_method().kernel()
        assert threshold / 100 < np.abs(found - expected).max() < 100 * threshold


def test_a_potential_of_the_users_own_is_never_bypassed():
    mf = accelerated(scf.RHF(water()))
    ours, theirs = mf.nuc_grad_method(), mf.undo_screening().nuc_grad_method()
    for gradients in ours, theirs:
        gradients.get_veff = lambda mol, dm, g=gradients: g.get_j(mol, dm)
    np.testing.assert_allclose(ours.kernel(), theirs.kernel(), atol=1e-12)


def test_results_do_not_depend_on_threads():
    mf, results = accelerated(scf.RHF(molecule())), []
    try:
        for threads in 1, 3:
            sk.set_num_threads(threads)
            with lib.with_omp_threads(threads):
                results.append(mf.nuc_grad_method().kernel())
    finally:
        sk.set_num_threads(None)
    np.testing.assert_array_equal(*results)
