"""Saved stores, XYZ files, and the example that starts from one."""

import errno
import gzip
import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
from pyscf import scf

import sparsekit as sk
from sparsekit import screening
from tests.helpers import ROOT, draw
from tests.screening.molecules import CHAIN, WATER, budget_for, exact_jk, integrals, molecule, water

XYZ = "3\nwater\nO 0 0 0\nH 0 0.757 0.586\nH 0 -0.757 0.586\n"
ATOMS = [("O", (0, 0, 0)), ("H", (0, 0.757, 0.586)), ("H", (0, -0.757, 0.586))]


@pytest.fixture
def saved(tmp_path):
    screening.plan(molecule()).build().save(tmp_path / "store.h5")
    return tmp_path / "store.h5"


@pytest.mark.parametrize("share", [0, 0.5, 2])
def test_a_loaded_store_is_the_saved_one(rng, tmp_path, share):
    plan = screening.plan(molecule(), 1e-9, omega=-0.2)
    store = plan.build(budget_for(plan, share))
    store.save(tmp_path / "store.h5")
    loaded = screening.load(tmp_path / "store.h5", molecule(charge=1, spin=1), omega=-0.2)
    dm = draw(rng, (store.nao, store.nao))
    assert repr(loaded) == repr(store)
    np.testing.assert_array_equal(loaded.get_jk(dm), store.get_jk(dm))


@pytest.mark.parametrize(("saved_share", "share"), [(2, 0), (2, 0.05), (2, 0.9), (0.8, 0.1)])
def test_only_what_fits_is_loaded(rng, tmp_path, saved_share, share):
    plan, saved = screening.plan(molecule()), tmp_path / "store.h5"
    plan.build(budget_for(plan, saved_share)).save(saved)
    budget = budget_for(plan, share)
    loaded, dm = screening.load(saved, molecule(), budget), draw(rng, integrals().shape[:2])
    assert loaded.nbytes == plan.build(budget).nbytes <= share * plan.nbytes
    np.testing.assert_allclose(loaded.get_jk(dm), exact_jk(integrals(), dm), atol=5e-9, rtol=0)


def as_specified(file, starts, eri):
    """`doubles` and `singles` by the five rules of the file format, from exact integrals."""
    (threshold, level, ceiling, *_), Q = file["settings"], file["bounds"][...]
    pairs = [(i, j) for i in range(len(Q)) for j in range(i + 1) if Q[i, j] * Q.max() > threshold]
    rows = [
        (p, Q[i, j], 0.5 if i == j else 1, a, b)
        for p, (i, j) in enumerate(sorted(pairs, key=lambda pair: -Q[pair]))
        for b in range(starts[j], starts[j + 1])
        for a in range(starts[i], starts[i + 1])
    ]
    p, bound, share, a, b = map(np.array, zip(*rows, strict=True))
    sizes = np.outer(bound, bound) * (p[:, None] >= p)
    held = (level < sizes) & (sizes <= ceiling)
    shares = np.outer(share, share) * np.where(p[:, None] == p, 0.5, 1)
    values = np.pad(held * shares * eri[a, b][:, a, b], ((0, 7), (0, 0)))
    is_large = held.any(1)[:, None] & (sizes > max(level, 2**24 * threshold))
    doubles, singles = [], []
    for top in range(0, len(rows), 8):
        columns = np.flatnonzero(held[top : top + 8].any(0))
        last_large = np.flatnonzero(is_large[top : top + 8].any(0)).max(initial=-1)
        for column in range(columns[0], columns[-1] + 1) if len(columns) else ():
            (doubles if column <= last_large else singles).extend(values[top : top + 8, column])
    return doubles, singles


@pytest.mark.parametrize(
    ("kind", "threshold", "share"),
    [("chain", 1e-10, 2), ("chain", 1e-10, 0.1), ("chain", 1e-10, 0.8), ("cartesian", 0, 0.5)],
)
def test_a_file_is_as_the_manual_specifies(tmp_path, kind, threshold, share):
    mol = molecule(kind)
    plan = screening.plan(mol, threshold)
    plan.build(budget_for(plan, share)).save(tmp_path / "store.h5")
    with h5py.File(tmp_path / "store.h5") as file:
        assert dict(file.attrs) == {"format": "sparsekit-screened-integrals", "version": 1}
        assert file["settings"][3:].tolist() == [0, mol.cart]
        assert file["basis/kinds"][...].tolist() == mol._bas[:, 1:4].tolist()
        doubles, singles = as_specified(file, mol.ao_loc, integrals(kind))
        np.testing.assert_allclose(file["doubles"], doubles, rtol=1e-12, atol=1e-14)
        np.testing.assert_allclose(file["singles"], singles, rtol=1e-7, atol=1e-14)


def test_version_1_is_still_read(rng):
    mol = molecule(atom="Li 0 0 0; H 0 0 1.6; He 0 1 6", basis="sto-3g")
    store = screening.load(Path(__file__).parent / "versions" / "store-1.h5", mol)
    dm = draw(rng, (mol.nao, mol.nao))
    assert store.is_complete
    np.testing.assert_allclose(
        store.get_jk(dm), exact_jk(mol.intor("int2e"), dm), atol=1e-9, rtol=0
    )


@pytest.mark.parametrize(
    ("changes", "omega", "difference"),
    [
        ({"atom": CHAIN.replace("8.7", "8.700000001")}, None, "the geometry"),
        ({"basis": "3-21g"}, None, "the basis set"),
        ({"atom": WATER}, None, "the atoms"),
        ({"cart": True}, None, "Cartesian"),
        ({}, 0.3, "omega; pass omega=0.0"),
    ],
)
def test_a_file_is_tied_to_its_molecule(saved, changes, omega, difference):
    with pytest.raises(ValueError, match=f"another calculation.*{difference}"):
        screening.load(saved, molecule(**changes), omega=omega)


def test_an_earlier_file_survives_a_refusal_and_a_failure(saved, monkeypatch):
    before, store = saved.read_bytes(), screening.plan(water()).build()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        store.save(saved)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(h5py.Group, "create_dataset", full)
        with pytest.raises(OSError, match="nothing was changed"):
            store.save(saved, overwrite=True)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
    store.save(saved, overwrite=True)
    assert screening.load(saved, water()).nbytes == store.nbytes


def test_damage_is_reported_or_harmless(rng, saved):
    content, mol = saved.read_bytes(), molecule()
    dm = draw(rng, (mol.nao, mol.nao))
    expected, refused = screening.load(saved, mol).get_jk(dm), 0
    for at in [*range(0, 9000, 150), *rng.integers(len(content), size=20)]:
        saved.write_bytes(content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])
        try:
            store = screening.load(saved, mol)
        except sk.FileFormatError:
            refused += 1
        else:
            np.testing.assert_array_equal(store.get_jk(dm), expected)
    assert refused > 30
    saved.write_bytes(content[: len(content) // 2])
    with pytest.raises(sk.FileFormatError, match="damaged or truncated"):
        screening.load(saved, mol)


def test_other_files_are_refused(saved, tmp_path):
    sk.save(tmp_path / "matrix.h5", sk.from_dense(np.eye(2)))
    (tmp_path / "water.xyz").write_text(XYZ)
    with h5py.File(saved, "r+") as file:
        file.attrs["version"] = 2
    for name, message in (
        ("matrix.h5", "no screened integrals"),
        ("water.xyz", "not an HDF5 file"),
        ("store.h5", "version 2"),
    ):
        with pytest.raises(sk.FileFormatError, match=message):
            screening.load(tmp_path / name, molecule())
    with pytest.raises(FileNotFoundError):
        screening.load(tmp_path / "absent.h5", molecule())


@pytest.mark.parametrize(
    "content",
    [
        XYZ.encode(),
        XYZ.replace("\n", "\r\n").encode("utf-8-sig"),
        XYZ.replace("\n", "\r").encode("utf-16"),
        gzip.compress(XYZ.encode(), mtime=0),
        XYZ.replace("water", "").replace(" ", "\t").rstrip().encode(),
        XYZ.replace("water", "# 3 Å").encode("cp1252"),
        XYZ.replace("water", "18").encode(),
        (
            XYZ.replace("0.586", "5.86*^-1\t0.3")
            + "1671.4\t3803.6\t\nO\tO\t\nInChI=1S/H2O\tInChI=1S/H2O\n"
        ).encode(),
        f"\n{XYZ}\n\n".replace("0.586", "5.86D-01  -0.4  # a charge").encode(),
        XYZ.replace("-", "\N{MINUS SIGN}").encode(),
        XYZ.replace("water", 'Properties=species:S:1:pos:R:3 pbc="F F F"').encode(),
        XYZ.replace("water", 'Lattice="5 0 0 0 5 0 0 0 5" pbc=[F, F, F]').encode(),
        b"3\ncharges\nO 0.0 0.0 0.0 -0.8\nH 0.0 0.757 0.586 0.4\nH 0.0 -0.757 0.586 0.4\n",
    ],
)
def test_xyz_files_as_people_save_them(tmp_path, content):
    (tmp_path / "water.xyz").write_bytes(content)
    assert screening.read_xyz(tmp_path / "water.xyz") == ATOMS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3\n", "4\n", "declares 4 atoms, but 3 follow"),
        ("3\n", "2\n", "line 5 .* nothing after the 2 declared"),
        ("water\n", "", "has a title line"),
        ("3\nwater\n", "", "line 1 holds 'O 0 0 0'; expected the number of atoms"),
        ("0.757", "0,757", "line 4 .* decimal points"),
        ("0.757", "nan", "line 4"),
        ("O 0 0 0", "O 0 0", "line 3"),
        ("O 0", "119 0", "line 3"),
        (XYZ, XYZ.replace("O ", "1 8 ").replace("H ", "2 1 "), "line 3 .* number in front"),
        (XYZ, XYZ.replace("O ", "O 0 ").replace("H ", "H -1 "), "line 3 .* number in front"),
        (XYZ, XYZ.replace("O ", "O 8.0 ").replace("H ", "H 1.0 "), "line 3 .* number in front"),
        ("water", "Lattice = [[5, 0, 0], [0, 5, 0], [0, 0, 5]] pbc=[F, F, T]", "periodic lattice"),
        ("water", 'Lattice="5 0 0 0 5 0 0 0 5"', "periodic lattice"),
        ("water", "Properties=species:S:1:forces:R:3:pos:R:3", "position first"),
        (XYZ, XYZ * 2, "2 geometries; choose one with frame="),
        (XYZ, "", "is empty"),
    ],
)
def test_doubtful_xyz_files_are_refused(tmp_path, old, new, message):
    (tmp_path / "water.xyz").write_text(XYZ.replace(old, new, 1))
    with pytest.raises(sk.FileFormatError, match=message):
        screening.read_xyz(tmp_path / "water.xyz")


def test_a_frame_of_a_trajectory(tmp_path):
    (tmp_path / "path.xyz").write_text(XYZ.replace("0.586", "0.6") + XYZ)
    assert screening.read_xyz(tmp_path / "path.xyz", -1) == ATOMS
    assert screening.read_xyz(tmp_path / "path.xyz", 0) != ATOMS
    with pytest.raises(ValueError, match="frame is 2"):
        screening.read_xyz(tmp_path / "path.xyz", 2)
    for frame in "last", "", 0.0, True:
        with pytest.raises(TypeError, match="expected an integer"):
            screening.read_xyz(tmp_path / "path.xyz", frame)


def test_the_example_goes_from_an_xyz_file_to_an_energy(tmp_path, capsys):
    (tmp_path / "water.xyz").write_text(XYZ)
    example = runpy.run_path(str(ROOT / "examples" / "xyz_to_energy.py"))
    example["main"]([str(tmp_path / "water.xyz"), "--charge", "1", "--spin", "1"])
    printed = float(capsys.readouterr().out.split("energy:")[1].split()[0])
    assert printed == pytest.approx(scf.UHF(water(charge=1, spin=1)).kernel(), abs=1e-8)
    assert len(screening.read_xyz(example["SAMPLE"])) == 18


def test_the_example_fits_the_density_if_asked(tmp_path, capsys):
    (tmp_path / "water.xyz").write_text(XYZ)
    main = runpy.run_path(str(ROOT / "examples" / "xyz_to_energy.py"))["main"]
    main([str(tmp_path / "water.xyz"), "--fit"])
    printed = float(capsys.readouterr().out.split("energy:")[1].split()[0])
    assert printed == pytest.approx(scf.RHF(water()).density_fit().kernel(), abs=1e-8)


def test_the_example_gives_a_valence_basis_its_core_potential(tmp_path, capsys):
    (tmp_path / "hi.xyz").write_text("2\n\nI 0 0 0\nH 0 0 1.6\n")
    main = runpy.run_path(str(ROOT / "examples" / "xyz_to_energy.py"))["main"]
    main([str(tmp_path / "hi.xyz"), "--basis", "lanl2dz"])
    printed = float(capsys.readouterr().out.split("energy:")[1].split()[0])
    mol = molecule("ecp and ghost", atom="I 0 0 0; H 0 0 1.6")
    assert printed == pytest.approx(scf.RHF(mol).kernel(), abs=1e-8)
    with pytest.raises(SystemExit, match="spin"):
        main([str(tmp_path / "hi.xyz"), "--basis", "lanl2dz", "--charge", "1"])
