from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsekit as sk

N = 40
A = sp.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(N, N), format="csr")
X = np.cos(np.arange(N))
B = A @ X


@pytest.fixture(autouse=True)
def system(run):
    scipy.io.mmwrite("A.mtx", A, symmetry="symmetric")
    np.savetxt("b.txt", B)


def test_without_a_right_hand_side_the_solution_is_ones(run):
    done = run("solve A.mtx -o x.out")
    assert (done.status, done.err) == (0, "")
    assert "A @ ones" in done.out
    np.testing.assert_allclose(np.loadtxt("x.out"), 1, atol=1e-7)


@pytest.mark.parametrize(
    ("rhs", "write", "output", "read"),
    [
        ("b.npy", np.save, "x.npy", np.load),
        ("b.mtx", lambda path, b: scipy.io.mmwrite(path, b[:, None]), "x.mtx", scipy.io.mmread),
        ("b.mtx", lambda path, b: scipy.io.mmwrite(path, sp.coo_array([b])), "x.h5", sk.load),
        (
            "b.csv",
            lambda path, b: np.savetxt(path, b, header="load", comments=""),
            "x.csv",
            np.loadtxt,
        ),
    ],
)
def test_right_hand_sides_and_solutions_in_files(run, rhs, write, output, read):
    write(rhs, B)
    report = run(f"solve A.mtx -b {rhs} -o {output} --rtol 1e-6 --method cg --json").json
    x = read(output).ravel()
    assert (report["converged"], report["status"], report["method"]) == (True, "converged", "cg")
    assert report["residual"] == pytest.approx(np.linalg.norm(B - A @ x) / np.linalg.norm(B))
    np.testing.assert_allclose(x, X, atol=1e-4)


def test_a_heading_that_looks_like_a_value(run):
    np.savetxt("b.csv", B, header="0", comments="")
    run("solve A.mtx -b b.csv").assert_refused("--header")
    assert run("solve A.mtx -b b.csv --header -o x.npy").status == 0
    np.testing.assert_allclose(np.load("x.npy"), X, atol=1e-6)


def test_several_right_hand_sides(run):
    np.savetxt("b.csv", np.column_stack([B, 0 * B]), delimiter=";")
    assert run("solve A.mtx -b b.csv --json").json["status"] == ["converged"] * 2
    assert "converged, converged" in run("solve A.mtx -b b.csv -o x.csv").out
    np.testing.assert_allclose(np.loadtxt("x.csv", delimiter=","), np.outer(X, [1, 0]), atol=1e-6)


@pytest.mark.parametrize("options", ["", "--max-memory 0.004"])
def test_a_whole_system_in_one_file(run, options):
    sk.save("f.h5", A, "K")
    sk.save("f.h5", B, "b")
    report = run(f"solve f.h5 --name K --rhs-name b --output-name x --json {options}").json
    assert (report["streamed"], report["output"]) == (bool(options), "f.h5:x")
    np.testing.assert_allclose(sk.load("f.h5", "x"), X, atol=1e-6)


def test_a_file_given_as_the_right_hand_side_means_its_vector(run):
    sk.save("f.h5", A, "K")
    sk.save("f.h5", B, "b")
    assert run("solve f.h5 -b f.h5 --json").json["rhs"] == "f.h5:b"


def test_a_failed_solve_exits_with_1_and_writes_no_solution(run):
    line = "solve A.mtx -b b.txt -o x.txt --method cg --preconditioner none --maxiter 1"
    done = run(f"{line} --json --plot history.png")
    assert (done.status, done.json["status"], done.err.count("\n")) == (1, "iteration_limit", 1)
    assert not Path("x.txt").exists()
    assert Path("history.png").read_bytes().startswith(b"\x89PNG")
    assert run(f"{line} --keep-unconverged").status == 1
    assert np.loadtxt("x.txt").shape == (N,)


def test_the_precision_limit_is_reported_and_is_no_failure(run):
    n = 500
    sp.save_npz("A.npz", sp.diags_array([-1, 2, -1], offsets=[-1, 0, 1], shape=(n, n), dtype="f4"))
    np.save("b.npy", np.cos(np.arange(n, dtype="f4") / 300))
    done = run("solve A.npz -b b.npy --method cg --json")
    assert (done.status, done.json["status"], done.json["converged"]) == (
        0,
        "precision_limit",
        False,
    )
    assert done.err.startswith("sparsekit: ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("wide.mtx", "has shape (2, 3); expected a square matrix"),
        ("A.mtx -b short.txt", "short.txt has shape (2,); expected 40 values"),
        ("A.mtx -b typo.txt", "typo.txt: line 2 holds '2.O'"),
        ("A.mtx -b nan.txt", "nan"),
        ("A.mtx -o A.mtx --overwrite", "would replace the input A.mtx"),
        ("A.mtx -b b.txt -o b.txt --overwrite", "would replace the input b.txt"),
        ("A.mtx -o short.txt", "--overwrite"),
        ("A.mtx -o absent/x.txt", "No such folder"),
        ("A.mtx --method qr", "invalid choice: 'qr'"),
        ("A.mtx --rtol -1", "rtol"),
        ("A.mtx --max-memory 5", "sparsekit convert"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(run, options, message):
    scipy.io.mmwrite("wide.mtx", sp.eye_array(2, 3))
    for name, text in {"short": "1\n2", "typo": "1\n2.O", "nan": "nan\n" * N}.items():
        Path(f"{name}.txt").write_text(text)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run(f"solve {options}").assert_refused(message)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_solution_without_a_name_leaves_the_file_as_usable(run):
    sk.save("m.h5", A, "K")
    sk.save("m.h5", B, "b")
    for _ in range(2):
        assert run("solve m.h5 --rhs-name b -o m.h5 --overwrite").status == 0
    np.testing.assert_allclose(sk.load("m.h5", "/"), X, atol=1e-6)


def test_a_named_solution_never_replaces_an_input_that_is_not_hdf5(run):
    before = Path("A.mtx").rename("A").read_bytes()
    run("solve A --output-name x --overwrite").assert_refused("would replace the input")
    assert Path("A").read_bytes() == before


@pytest.mark.parametrize(
    "options",
    [
        "f.h5 --name soft --output-name K",
        "f.h5 --name K --output-name M",
        "f.h5 --name K --output-name dense",
        "f.h5 --name K --rhs-name load --output-name b",
        "A.mtx -b far.h5 --follow-external -o f.h5 --output-name b",
        "f.h5 --name K -o A.mtx",
        "A.mtx -o two.npz",
    ],
)
def test_overwrite_replaces_nothing_but_a_solution(run, options):
    for name, item in {"K": A, "M": A, "b": B, "dense": A.toarray()}.items():
        sk.save("f.h5", item, name)
    with h5py.File("f.h5", "r+") as file, h5py.File("far.h5", "w") as far:
        file["soft"], file["load"] = h5py.SoftLink("/K"), h5py.SoftLink("/b")
        far["b"] = h5py.ExternalLink("f.h5", "b")
    np.savez("two.npz", B, B)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run(f"solve {options} --overwrite").assert_refused("the solution would replace")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_node_numbers_order_the_loads(run):
    Path("b.csv").write_text("node,load\n" + "".join(f"{k + 1},{B[k]}\n" for k in range(N)[::-1]))
    run("solve A.mtx -b b.csv").assert_refused("--index")
    for _ in range(2):
        assert run("solve A.mtx -b b.csv --index -o x.csv --overwrite").status == 0
    np.testing.assert_allclose(np.loadtxt("x.csv"), X, atol=1e-6)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_shown_only_on_a_terminal(run, terminal):
    assert ("100%" in run("solve A.mtx --method cg", terminal=terminal).err) == terminal
