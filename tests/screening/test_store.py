"""J and K from a store, whole or in part, against all of PySCF's integrals."""

import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyscf import lib

import sparsekit as sk
from sparsekit import screening
from tests.helpers import DEVICES, draw, run_python
from tests.screening.molecules import KINDS, budget_for, exact_jk, integrals, molecule, symmetric


def part_of(plan, share):
    return plan.build(budget_for(plan, share))


def waters(count):
    one = ("O", 0, 0, 0), ("H", 0, 0.757, 0.586), ("H", 0.7, -0.2, 0.586)
    return molecule(atom=[(a, (x, y, z + 3 * i)) for i in range(count) for a, x, y, z in one])


@pytest.mark.parametrize("omega", [None, 0.3, -0.3])
@pytest.mark.parametrize("kind", KINDS)
def test_j_and_k_are_right_for_every_kind_of_basis(rng, kind, omega):
    mol = molecule(kind)
    plan, dm = screening.plan(mol, omega=omega), draw(rng, (mol.nao, mol.nao))
    expected = exact_jk(integrals(kind, omega), dm)
    for store in plan.build(), plan.build(0):
        assert np.abs(store.get_jk(dm) - expected).max() <= min(store.error_bound(dm), 2e-8)
    assert mol.omega == 0


@pytest.mark.parametrize("threshold", [1e-5, 1e-10, 1e-13, 0])
def test_every_single_integral_is_within_the_threshold(threshold):
    eri, store = integrals(), screening.plan(molecule(), threshold).build()
    J, K = store.get_jk(np.eye(store.nao**2).reshape(eri.shape))
    assert np.abs(J - eri).max() <= threshold + 5e-15
    assert np.abs(K - eri.transpose(1, 2, 0, 3)).max() <= threshold + 5e-15


def test_small_integrals_take_half_the_room():
    plan = screening.plan(molecule())
    store = plan.build()
    doubles, singles, *_ = store._panels
    assert store.nbytes == plan.nbytes == doubles.nbytes + singles.nbytes
    assert singles.size > doubles.size / 3 > 0


@pytest.mark.parametrize("share", [1.5, 0.5])
@pytest.mark.parametrize("hermi", [0, 1, 2])
def test_stacked_complex_and_unsymmetric_densities_whatever_the_hint(rng, hermi, share):
    store = part_of(screening.plan(molecule()), share)
    dms = draw(rng, (2, 3, store.nao, store.nao), complex)
    dms[0, 0] += dms[0, 0].conj().T
    dms[0, 1] -= dms[0, 1].conj().T
    dms[1, 0] = 0
    expected = exact_jk(integrals(), dms)
    np.testing.assert_allclose(store.get_jk(dms, hermi), expected, atol=2e-8, rtol=0)
    J, none = store.get_jk(dms, hermi, with_k=False)
    nothing, K = store.get_jk(dms, hermi, with_j=False)
    assert none is nothing is None
    np.testing.assert_allclose([J, K], expected, atol=2e-8, rtol=0)


@pytest.mark.parametrize("hermi", [1, 2])
def test_the_error_bound_covers_what_a_hint_takes_for_rounding(rng, hermi):
    store = screening.plan(molecule()).build()
    dm = 1e-14 * draw(rng, (store.nao, store.nao), complex)
    error = np.abs(store.get_jk(dm, hermi) - exact_jk(integrals(), dm)).max()
    assert error <= store.error_bound(dm) <= 1000 * error


def test_densities_of_any_type_and_order(rng):
    store = screening.plan(molecule()).build()
    dm = rng.integers(-100, 100, (store.nao, store.nao))
    expected = store.get_jk(dm.astype(float))
    for given in dm.astype(np.int8), dm.astype(">f4"), np.asfortranarray(dm), dm.tolist():
        np.testing.assert_array_equal(store.get_jk(given), expected)
    assert store.get_jk(np.empty((0, *dm.shape)))[1].shape == (0, *dm.shape)
    with pytest.raises(ValueError, match=rf"dm has shape \(3, 3\); expected \({store.nao}, "):
        store.get_jk(np.eye(3))
    with pytest.raises(ValueError, match=r"dm\[0, 0\] is nan"):
        store.get_jk(dm * np.nan)


def test_recomputing_screens_j_and_k_each_by_its_own_blocks():
    store, n = screening.plan(molecule()).build(0), molecule().nao
    for i, j in (0, 0), (1, n - 1), (n - 2, 14):
        dm = np.zeros((n, n))
        dm[i, j] = 1
        separately = store.get_jk(dm, with_k=False)[0], store.get_jk(dm, with_j=False)[1]
        np.testing.assert_allclose(separately, exact_jk(integrals(), dm), atol=1e-10, rtol=0)


def test_a_tiny_change_of_density_is_recomputed_to_its_own_scale(rng):
    store = screening.plan(molecule()).build(0)
    dm = symmetric(rng, store.nao)
    scaled_back = 1e12 * np.array(store.get_jk(1e-12 * dm))
    np.testing.assert_allclose(scaled_back, exact_jk(integrals(), dm), atol=1e-6, rtol=0)


def test_more_memory_stores_more_and_never_changes_the_answer(rng):
    plan = screening.plan(molecule())
    stores = [part_of(plan, share) for share in (0, 0.2, 0.5, 0.8, 1.01)]
    fractions = [store.stored_fraction for store in stores]
    assert fractions == sorted(set(fractions))
    assert [store.is_complete for store in stores] == [False] * 4 + [True]
    assert 0.48 * plan.nbytes < stores[2].nbytes <= 0.5 * plan.nbytes
    dm = symmetric(rng, stores[0].nao)
    for store in stores:
        np.testing.assert_allclose(store.get_jk(dm), exact_jk(integrals(), dm), atol=5e-9, rtol=0)


@pytest.mark.parametrize("threshold", [0, 1e-10, 1e-6])
@pytest.mark.parametrize("share", [0.05, 0.4, 0.9])
def test_a_band_holds_or_recomputes_every_integral_once(share, threshold):
    plan = screening.plan(molecule(), threshold)
    store, dm = part_of(plan, share), np.full(integrals().shape[:2], 1e3)
    assert 0.8 * share * plan.nbytes < store.nbytes <= share * plan.nbytes
    assert np.abs(store.get_jk(dm) - exact_jk(integrals(), dm)).max() <= store.error_bound(dm)


def test_half_of_the_room_holds_more_than_half_of_the_quartets():
    assert part_of(screening.plan(waters(4)), 0.5).stored_fraction > 0.55


def test_a_store_planned_for_a_small_density_is_right_for_a_large_one(rng):
    mol = molecule()
    dm = symmetric(rng, mol.nao)
    for scale in 1e-9, 0:
        store = screening.plan(mol, density=scale * dm).build()
        assert store.nbytes < 0.7 * screening.plan(mol).nbytes
        np.testing.assert_allclose(store.get_jk(dm), exact_jk(integrals(), dm), atol=5e-9, rtol=0)


def test_a_threshold_above_every_integral_leaves_zeros():
    plan = screening.plan(molecule(), 1e3)
    for store in plan.build(), plan.build(0):
        assert not np.any(store.get_jk(np.eye(store.nao)))
        assert not store.coulomb().get_j(np.eye(store.nao)).any()


def test_without_a_budget_the_available_memory_is_one(monkeypatch):
    plan = screening.plan(waters(3))
    available = 1e6 * budget_for(plan, 1)
    monkeypatch.setattr("sparsekit.screening._room.available_memory", lambda: available)
    assert 0 < plan.build().stored_fraction < 1


@pytest.mark.parametrize("share", [0.5, 1.5])
def test_allocations_stay_inside_the_budget(rng, share):
    plan, dms = screening.plan(waters(4)), draw(rng, (3, 52, 52), complex)
    budget = budget_for(plan, share)
    part_of(screening.plan(molecule()), 0.5).get_jk(np.eye(molecule().nao))  # loads the kernels
    tracemalloc.start()
    try:
        store = plan.build(budget)
        store.get_jk(dms)
        peak = tracemalloc.get_traced_memory()[1] - 2 * dms.nbytes
    finally:
        tracemalloc.stop()
    assert store.nbytes < peak <= store.nbytes + store.workspace_nbytes <= 1e6 * budget


def test_many_threads_do_not_break_the_budget(monkeypatch):
    monkeypatch.setattr("sparsekit.screening._store.engine.get_num_threads", lambda: 1000)
    store = screening.plan(waters(4)).build(20)
    assert 0 < store.nbytes <= 20e6 - store.workspace_nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_process_grows_by_less_than_the_budget():
    printed = run_python(
        """
        import numpy as np, pathlib
        from pyscf import lib, gto
        from sparsekit import screening

        def megabytes(name):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(status.split(name)[1].split()[0]) * 1024 / 1e6

        def run(count, budget):
            atoms = [("He", (0, 0, 0.9 * i)) for i in range(count)]
            plan = screening.plan(gto.M(atom=atoms, basis="cc-pvtz"))
            store = plan.build(budget)
            store.get_jk(np.eye(store.nao))
            return plan.nbytes

        run(2, None), run(2, 0)
        before, earlier_peak = megabytes("VmRSS:"), megabytes("VmHWM:")
        whole = run(9, 30)
        print(whole / 1e6, megabytes("VmHWM:") - before, earlier_peak - before)
        """,
        SPARSEKIT_NUM_THREADS="2",
    )
    whole, growth, earlier = map(float, printed.split())
    assert whole > 45
    assert 15 < growth <= max(30, earlier)


def test_results_do_not_depend_on_threads(rng):
    plan, dm = screening.plan(waters(4)), draw(rng, (52, 52))
    results = []
    try:
        for threads in 1, 3:
            sk.set_num_threads(threads)
            with lib.with_omp_threads(threads):
                results.append([store.get_jk(dm) for store in (plan.build(), plan.build(0))])
    finally:
        sk.set_num_threads(None)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(*results[0], atol=1e-8, rtol=0)


def test_a_store_is_shared_between_threads_and_pickled(rng):
    store = part_of(screening.plan(molecule()), 0.7)
    dms = draw(rng, (8, store.nao, store.nao))
    expected = [store.get_jk(dm) for dm in dms]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(store.get_jk, dms)), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(store)).get_jk(dms[0]), expected[0])


def test_the_progress_bar_reaches_its_end(capsys):
    plan = screening.plan(molecule())
    plan.build()
    assert not capsys.readouterr().err
    plan.build(progress=True)
    assert "integrals: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("blocksize", [8, 32, 128])
@pytest.mark.parametrize("kind", ["chain", "high angular momentum", "one function"])
def test_the_coulomb_operator_gives_j(rng, kind, blocksize):
    store = screening.plan(molecule(kind)).build()
    coulomb, dms = (
        store.coulomb(blocksize=blocksize),
        draw(rng, (2, 2, store.nao, store.nao), complex),
    )
    np.testing.assert_allclose(coulomb.get_j(dms), exact_jk(integrals(kind), dms)[0], atol=2e-8)
    dm, matrix = dms[0, 0].real, coulomb.operator.to_scipy()
    J = coulomb.unpack(coulomb.operator @ coulomb.pack(dm))
    np.testing.assert_allclose(J, store.get_jk(dm)[0], atol=1e-12, rtol=0)
    assert matrix.blocksize == (blocksize, blocksize)
    np.testing.assert_array_equal(matrix.toarray(), matrix.toarray().T)


def test_the_coulomb_operator_leaves_out_the_empty_blocks(rng):
    store, dm = screening.plan(waters(4)).build(), draw(rng, (52, 52))
    coulomb = store.coulomb()
    assert coulomb.operator.nnz < 0.95 * coulomb.operator.shape[0] ** 2
    np.testing.assert_allclose(coulomb.get_j(dm), store.get_jk(dm)[0], atol=1e-12, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_float32_gives_j_to_seven_digits_on_every_device(rng, device):
    store = screening.plan(molecule()).build()
    coulomb, dm = store.coulomb(device, dtype="float32"), symmetric(rng, store.nao)
    assert coulomb.operator.device.startswith(device)
    J, sizes = exact_jk(integrals(), dm)[0], exact_jk(np.abs(integrals()), np.abs(dm))[0]
    assert np.all(np.abs(coulomb.get_j(dm) - J) <= 4e-7 * sizes + 5e-9)


def test_what_the_coulomb_operator_cannot_do_is_refused():
    plan = screening.plan(molecule())
    with pytest.raises(TypeError, match="does not hold float64; pass dtype='float32'"):
        plan.build().coulomb("neuron-emu")
    with pytest.raises(ValueError, match="multiple of 8"):
        plan.build().coulomb(blocksize=12)
    with pytest.raises(ValueError, match="larger max_memory"):
        plan.build(0).coulomb()
