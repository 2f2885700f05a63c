"""What an accelerated object does unasked: its threshold, threads, patches and use of memory."""

import functools
import io
import threading

import numpy as np
import pytest
from pyscf import dft, lib, scf

import sparsekit as sk
from sparsekit import screening
from sparsekit.screening._kernels import fitting, gradient, integrals, staircase
from sparsekit.screening._pyscf import memory
from tests.helpers import run_python
from tests.screening.molecules import BENT, KINDS, energy, molecule, water


@pytest.mark.parametrize(
    ("tolerances", "threshold"),
    [
        ({}, 1e-10),
        ({"conv_tol": 1e-5}, 1e-10),
        ({"conv_tol": 1e-12}, 1e-13),
        ({"direct_scf_tol": 1e-15}, 1e-12),
        ({"conv_tol_grad": 1e-8}, 1e-11),
    ],
)
def test_the_default_threshold_follows_tolerances_that_are_set_at_any_time(tolerances, threshold):
    mf = screening.accelerate(scf.RHF(water())).density_fit(only_dfj=True).run().run(**tolerances)
    assert mf.stores[0].threshold == mf.tensors[0].threshold == threshold
    assert (
        screening.accelerate(scf.RHF(water())).newton().run(**tolerances).stores[0].threshold
        == threshold
    )
    assert (
        screening.accelerate(scf.RHF(water()), 1e-9).run(**tolerances).stores[0].threshold == 1e-9
    )


def test_a_nearly_dependent_basis_lowers_the_threshold_of_an_scf_and_of_a_plan():
    mol = molecule(atom=[("H", (0, 0, 0.7 * i)) for i in range(6)], basis="aug-cc-pvdz")
    least, store = np.linalg.eigvalsh(mol.intor("int1e_ovlp"))[0], screening.plan(mol).build()
    assert store.threshold == pytest.approx(1e-6 * least, rel=0.05, abs=0)
    expected = scf.RHF(mol).run().mo_energy
    for given in store, screening.plan(mol, 1e-10).build():
        mf = screening.accelerate(scf.RHF(mol), stores=given).run()
        assert (mf.stores[0] is given) == (given is store)
        assert mf.stores[0].threshold == store.threshold
        np.testing.assert_allclose(mf.mo_energy, expected, atol=2e-8, rtol=0)
    assert mf.run(conv_tol=1e-11).stores[0].threshold < store.threshold / 50


@pytest.mark.parametrize("fit", [None, {}, {"only_dfj": True}])
@pytest.mark.parametrize("make", [scf.RHF, scf.GHF, lambda mol: dft.UKS(mol, xc="hse06")])
def test_the_energys_error_is_within_its_bound_which_is_logged(make, fit):
    plain = make(molecule(basis="sto-3g")).set(max_cycle=2)
    if "grids" in vars(plain):
        plain.grids.atom_grid = (10, 14)
    plain = plain if fit is None else plain.density_fit(**fit)
    mf = screening.accelerate(plain, 1e-4).run(verbose=3, stdout=io.StringIO())
    error = abs(mf.e_tot - plain.energy_tot(mf.make_rdm1()))
    assert error <= mf.energy_error_bound() < 1e3 * error
    assert f"energy by at most {mf.energy_error_bound():.1e}" in mf.stdout.getvalue()


def test_seminumerical_exchange_afterwards_is_pyscfs_and_loses_nothing():
    mol = molecule(atom="H 0 0 0; H 0 0 .74")
    ours, theirs = (
        mf.run().COSX().run(verbose=3, stdout=io.StringIO())
        for mf in (screening.accelerate(scf.RHF(mol)), scf.RHF(mol))
    )
    assert ours.e_tot == pytest.approx(theirs.e_tot, abs=1e-9, rel=0)
    assert ours.energy_error_bound() == 0


def test_there_is_no_bound_without_a_density():
    with pytest.raises(ValueError, match="has not been run"):
        screening.accelerate(scf.RHF(water())).energy_error_bound()


def test_pyscfs_number_of_threads_is_obeyed(monkeypatch):
    tasks, threads = [], set()

    def watch(module, name, note):
        kernel = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: note(given[0]) or kernel(*given))

    for module, name in [
        (integrals, "diagonal"),
        (integrals, "fill"),
        (staircase, "contract"),
        (gradient, "accumulate"),
    ]:
        watch(module, name, tasks.append)
    watch(fitting, "three_centre", lambda _: threads.add(threading.current_thread()))
    sk.set_num_threads(4)
    try:
        for allowed in 1, 2:
            with lib.with_omp_threads(allowed):
                screening.accelerate(scf.RHF(water())).run().nuc_grad_method().kernel()
                screening.accelerate(scf.RHF(water()).density_fit()).run()
            assert max(tasks) == allowed
            assert (threads == {threading.current_thread()}) == (allowed == 1)
    finally:
        sk.set_num_threads(None)


def shifted(mf, h1e, s1e, vhf, dm, *rest, **options):
    return type(mf).get_fock(
        mf, h1e, s1e, vhf, dm, *rest, level_shift_factor=0.2 / (1 + len(mf.scf_summary))
    )


PATCHES = {
    "dynamic_level_shift": scf.addons.dynamic_level_shift,
    "one on another": lambda mf: scf.addons.dynamic_occ(
        scf.addons.frac_occ(scf.addons.dynamic_level_shift(mf))
    ),
    "partial": lambda mf: mf.set(get_fock=functools.partial(shifted, mf)),
    "method": lambda mf: mf.set(get_fock=shifted.__get__(mf)),
    "default": lambda mf: mf.set(get_fock=lambda *given, mf=mf, **_: shifted(mf, *given)),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_an_add_on_that_came_first_acts_on_the_copy(patch):
    plain = PATCHES[patch](scf.RHF(water())).set(max_cycle=3, diis=False)
    found = screening.accelerate(plain).kernel()
    assert not plain.scf_summary
    assert found == pytest.approx(plain.kernel(), abs=1e-9, rel=0)


def test_an_add_on_that_cannot_follow_is_refused_by_name():
    plain = scf.RHF(water())
    plain.get_occ = eval("lambda *given: scf.hf.get_occ(mf, *given)", {"scf": scf, "mf": plain})
    with pytest.raises(NotImplementedError, match="its get_occ uses a function that reads"):
        screening.accelerate(plain)

    class Occupier:
        def __call__(self, *given):
            return scf.hf.get_occ(self.mf, *given)

    plain.get_occ = Occupier()
    plain.get_occ.mf, plain.get_occ.mol = plain, plain.mol
    with pytest.raises(NotImplementedError, match=r"its get_occ uses an object \(Occupier\)"):
        screening.accelerate(plain)


@pytest.mark.parametrize("kind", KINDS)
def test_eri_is_the_store_expanded(kind, monkeypatch):
    mf = screening.accelerate(scf.RHF(molecule(kind)), 1e-10)
    assert mf._eri is None
    mf.get_jk(dm=np.eye(mf.mol.nao))
    expected = mf.mol.intor("int2e", aosym="s8")
    monkeypatch.setattr(type(mf.mol), "intor", None)
    np.testing.assert_allclose(mf._eri, expected, atol=1e-10, rtol=0)
    assert mf._eri is mf._eri


@pytest.mark.parametrize("budget", [None, 0])
def test_eri_is_made_only_when_asked_for_and_never_stale_or_edited_in_vain(budget):
    mf = screening.accelerate(scf.RHF(water()), max_memory=budget).newton().run()
    mf.get_veff()
    assert mf._screening._eri is None
    with pytest.raises(ValueError, match="read-only"):
        mf._eri[0] = 0
    mf.mol.set_geom_(BENT)
    np.testing.assert_allclose(mf._eri, mf.mol.intor("int2e", aosym="s8"), atol=1e-10)


DRIVERS = {
    "first order": screening.accelerate,
    "newton before": lambda mf: screening.accelerate(mf.newton()),
    "newton after": lambda mf: screening.accelerate(mf).newton(),
    "newton as a function": lambda mf: scf.newton(screening.accelerate(mf)),
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_eri_is_there_after_an_scf_that_was_only_prepared_or_was_interrupted(driver):
    def interrupt(_):
        assert mf._eri is None
        raise KeyboardInterrupt

    mf = DRIVERS[driver](scf.RHF(water())).run().build().dump_flags()
    expected = mf.mol.intor("int2e", aosym="s8")
    np.testing.assert_allclose(mf._eri, expected, atol=1e-10)
    with pytest.raises(KeyboardInterrupt):
        mf.run(callback=interrupt)
    np.testing.assert_allclose(mf._eri, expected, atol=1e-10)


def test_eri_is_absent_where_it_would_not_fit_unless_the_user_insists():
    mf = screening.accelerate(scf.RHF(water())).run(max_memory=1)
    assert mf._eri is None
    mf.mol.incore_anyway = True
    assert mf.MP2().kernel()[0] == pytest.approx(scf.RHF(water()).run().MP2().kernel()[0], abs=1e-8)


def test_integrals_that_have_made_room_still_serve(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_NEGLIGIBLE_SHARE", 0)
    plain = scf.RHF(molecule()).density_fit("weigend", only_dfj=True)
    mf = screening.accelerate(plain).run()
    store, tensor = mf.stores[0], mf.tensors[0]
    assert min(store._resident_nbytes, tensor.resident_nbytes) > 0
    assert mf._eri.size + mf.with_df._cderi.size
    assert store._resident_nbytes == tensor.resident_nbytes == 0
    np.testing.assert_allclose(mf.get_jk(), plain.get_jk(dm=mf.make_rdm1()), atol=1e-8)
    assert (mf.stores[0], mf.tensors[0]) == (store, tensor)
    store.save(tmp_path / "store.h5")
    assert energy(
        screening.accelerate(plain, stores=screening.load(tmp_path / "store.h5", mf.mol))
    ) == pytest.approx(energy(mf), abs=1e-9)


def test_the_next_method_finds_the_memory_that_the_store_had():
    printed = run_python(
        """
        from pyscf import gto, lib, scf
        from sparsekit import screening

        def used_after_scf(count, room):
            atoms = [("He", (0, 0, 0.9 * i)) for i in range(count)]
            mol = gto.M(atom=atoms, basis="cc-pvtz", verbose=0)
            before = lib.current_memory()[0]
            mf = screening.accelerate(scf.RHF(mol)).run(max_memory=before + room, max_cycle=1)
            after = lib.current_memory()[0]
            mf.get_jk()
            print(mf.stores[0].nbytes / 1e6, max(after, lib.current_memory()[0]) - before)

        used_after_scf(2, 100), used_after_scf(9, 150)
        """
    )
    store, growth = map(float, printed.split()[2:])
    assert growth < store / 3 > 15
