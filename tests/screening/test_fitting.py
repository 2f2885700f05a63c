"""Accelerated density fitting against PySCF's own."""

import copy
import pickle

import numpy as np
import pytest
from pyscf import df, dft, lib, mp, scf, tdscf

from sparsekit import screening
from tests.helpers import draw
from tests.screening.molecules import BENT, energy, molecule, symmetric, water


def fitted(mol=None, **options):
    return screening.accelerate(scf.RHF(mol or water()).density_fit(), **options)


def assert_screened(mf, plain):
    """It finds that energy, and with our tensor: PySCF's has not been made."""
    assert energy(mf) == pytest.approx(energy(plain), abs=1e-9, rel=0)
    assert mf.tensors
    assert vars(mf.with_df)["_cderi"] is mf.with_df._vjopt is mf.with_df._expanded is None


METHODS = {
    "RHF": lambda: scf.RHF(molecule(basis="def2-svp")),
    "UHF": lambda: scf.UHF(water(charge=1, spin=1)),
    "ROHF": lambda: scf.ROHF(water(charge=1, spin=1)),
    "GHF": lambda: scf.GHF(water(basis="sto-3g")).x2c1e(),
    "symmetry": lambda: scf.RHF(water(symmetry=True)),
    "PBE": lambda: dft.RKS(water(), xc="pbe"),
    "CAM-B3LYP": lambda: dft.UKS(water(charge=1, spin=1), xc="camb3lyp"),
    "HSE06": lambda: dft.RKS(water(), xc="hse06"),
    "smearing": lambda: scf.addons.smearing(scf.RHF(water()), sigma=0.1),
}


@pytest.mark.parametrize("method", METHODS)
def test_the_energy_is_pyscfs_for_every_method(method):
    mf = screening.accelerate(METHODS[method]().density_fit())
    assert_screened(mf, METHODS[method]().density_fit())
    assert not mf.stores


ORDERS = {
    "fitted first": lambda mf, **options: screening.accelerate(mf.density_fit(**options)),
    "accelerated first": lambda mf, **options: screening.accelerate(mf).density_fit(**options),
    "by the function": lambda mf, **options: df.density_fit(screening.accelerate(mf), **options),
}


@pytest.mark.parametrize("only_dfj", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_either_order_screens_both_j_and_k(order, only_dfj):
    mf = ORDERS[order](scf.RHF(water()), only_dfj=only_dfj)
    assert_screened(mf, scf.RHF(water()).density_fit(only_dfj=only_dfj))
    assert bool(mf.stores) == only_dfj
    assert (mf._eri is not None) == only_dfj


@pytest.mark.parametrize("only_dfj", [False, True])
def test_exact_integrals_from_before_the_fitting_do_not_reach_the_next_method(only_dfj):
    ours, theirs = (
        mp.mp2.RMP2(mf.run().density_fit("weigend", only_dfj=only_dfj)).kernel()[0]
        for mf in (screening.accelerate(scf.RHF(water())), scf.RHF(water()))
    )
    assert ours == pytest.approx(theirs, abs=1e-9, rel=0)


AROUND = {
    "newton": lambda mf: mf.newton(),
    "solvent": lambda mf: mf.PCM(),
    "to_ks": lambda mf: mf.to_ks("pbe0"),
    "pickle": lambda mf: pickle.loads(pickle.dumps(mf)) if hasattr(mf, "tensors") else mf,
    "deepcopy": lambda mf: copy.deepcopy(mf) if hasattr(mf, "tensors") else mf,
}


@pytest.mark.parametrize("step", AROUND)
def test_add_ons_and_copies_stay_screened(step):
    plain = AROUND[step](scf.RHF(water()).density_fit())
    assert_screened(screening.accelerate(plain), plain)
    assert_screened(AROUND[step](fitted().run()), plain)


AFTERWARDS = {
    "gradient": lambda mf: mf.nuc_grad_method().kernel(),
    "TDHF": lambda mf: tdscf.TDHF(mf).run(conv_tol=1e-7).e,
    "MP2": lambda mf: mf.MP2().kernel()[0],
    "MP2 in another basis": lambda mf: mf.MP2().density_fit("cc-pvdz-ri").kernel()[0],
    "CCSD": lambda mf: mf.CCSD().run().e_corr,
    "CASCI": lambda mf: mf.CASCI(2, 2).run().e_tot,
    "loop": lambda mf: np.vstack(list(mf.with_df.loop(7))),
    "_cderi": lambda mf: mf.with_df._cderi,
}


@pytest.mark.parametrize("step", AFTERWARDS)
def test_what_follows_an_scf_is_unchanged(step):
    mf = fitted()
    energy(mf)
    plain = mf.undo_screening()
    assert type(plain.with_df) is df.DF
    plain.with_df.build()
    np.testing.assert_allclose(AFTERWARDS[step](mf), AFTERWARDS[step](plain), atol=1e-7, rtol=0)


def test_generalised_densities_may_be_complex_and_unsymmetric(rng):
    plain, dm = scf.GHF(water()).density_fit(), draw(rng, (26, 26), complex)
    ours = screening.accelerate(plain).get_jk(dm=dm)
    np.testing.assert_allclose(ours, plain.get_jk(dm=dm, hermi=0), atol=1e-9)


def test_stale_orbitals_on_a_density_are_not_believed(rng):
    mf, dm = fitted().run(), symmetric(rng, 13)
    tagged = lib.tag_array(dm, mo_coeff=mf.mo_coeff, mo_occ=mf.mo_occ)
    np.testing.assert_allclose(mf.get_k(dm=tagged), mf.undo_screening().get_k(dm=dm), atol=1e-9)


def test_the_tensor_follows_the_geometry_and_the_auxiliary_basis():
    mf = fitted().run()
    mf.mol.set_geom_(BENT)
    assert not mf.tensors
    assert_screened(mf, scf.RHF(water(atom=BENT)).density_fit())
    scanner = mf.as_scanner()
    assert scanner(water()) == pytest.approx(energy(scf.RHF(water()).density_fit()), abs=1e-9)
    handle = scanner.with_df = df.DF(water())
    scanner.run()
    handle.auxbasis = "weigend"
    assert_screened(scanner, scf.RHF(water()).density_fit("weigend"))


@pytest.mark.parametrize(("budget", "available"), [(0, 1e12), (None, 1e3)])
def test_what_does_not_fit_the_budget_or_the_machine_streams(monkeypatch, budget, available):
    monkeypatch.setattr("sparsekit.screening._room.available_memory", lambda: available)
    mf = fitted(max_memory=budget)
    assert_screened(mf, scf.RHF(water()).density_fit())
    assert "100% of it on disk" in repr(mf.tensors[0])


def test_pyscfs_cached_tensor_gives_way_and_is_left_alone():
    plain = scf.RHF(water()).density_fit().run()
    cderi = plain.with_df._cderi
    assert_screened(screening.accelerate(plain), plain)
    assert plain.with_df._cderi is cderi


def test_a_tensor_of_the_users_own_is_never_bypassed(tmp_path):
    custom, mf = scf.RHF(water()).density_fit().run(), fitted().run()
    mf.with_df._cderi = custom.with_df._cderi = 0.99 * custom.with_df._cderi
    mf.with_df.auxmol = custom.with_df.auxmol = None
    assert energy(mf) == pytest.approx(energy(custom), abs=1e-9)
    with pytest.raises(NotImplementedError, match="_cderi holds integrals that are not"):
        screening.accelerate(custom)
    saving = fitted()
    saving.with_df._cderi_to_save = custom.with_df._cderi = str(tmp_path / "cderi.h5")
    assert energy(saving) == pytest.approx(energy(custom), abs=1e-9)


def test_a_fitting_object_of_the_users_own_is_refused_by_name():
    class Local(df.DF):
        pass

    with pytest.raises(NotImplementedError, match=r"its own with_df, a .*Local"):
        screening.accelerate(scf.RHF(water()).density_fit(with_df=Local(water())))
