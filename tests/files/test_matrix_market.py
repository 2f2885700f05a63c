import bz2
import gzip
import itertools
import lzma
import re
from decimal import Decimal

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsekit as sk
from sparsekit.files._matrix_market import careful, fast, reader
from sparsekit.files._matrix_market.header import Header
from tests.files.helpers import assert_same, dense, index_rows, random_matrix


@pytest.fixture(params=["careful", "fast", "tiny blocks"])
def parser(request, monkeypatch):
    """Small files take the careful path, so force them down those that large ones take."""
    if request.param != "careful":
        monkeypatch.setattr(reader, "FEWEST_FOR_FAST", 1)
    if request.param == "tiny blocks":
        monkeypatch.setattr(reader, "BLOCK_BYTES", 64)


@pytest.fixture
def load(path, parser):
    def load(kind, body):
        path.write_bytes(f"%%MatrixMarket matrix {kind}\n{body}".encode())
        return dense(sk.load(path))

    return load


def test_every_awkward_file_has_its_right_value(data_dir, parser):
    rows = index_rows(data_dir / "matrix_market")
    assert len(rows) == 47
    for row in rows:
        matrix = sk.load(data_dir / "matrix_market" / row["file"])
        matrix = sp.coo_array(matrix.reshape(int(row["rows"]), int(row["cols"]))).tocsr().tocoo()
        found = {
            f"{i},{j}": v for i, j, v in zip(*matrix.coords, matrix.data.tolist(), strict=True) if v
        }
        pairs = (item.split("=") for item in row["expected_entries_0_based"].split())
        expected = {at: int(v) if v.lstrip("-").isdigit() else complex(v) for at, v in pairs}
        assert found == expected, row["file"]


def test_collection_matrices_equal_scipys_reading(data_dir):
    files = sorted((data_dir / "matrices").glob("*.mtx.gz"))
    assert len(files) == 28
    for file in files:
        ours, theirs = sk.load(file), scipy.io.mmread(file, spmatrix=False)
        assert (ours.nnz, ours.dtype, (ours != theirs).nnz) == (theirs.nnz, theirs.dtype, 0), file


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("1.5D+02", 150.0),
        ("-2.5d-3", -0.0025),
        ("+1.5", 1.5),
        ("0.1500-100", 1.5e-101),
        ("0.25+101", 2.5e100),
        ("1.5Q1", 15.0),
        (".5", 0.5),
        ("5.", 5.0),
        ("5.E1", 50.0),
        ("-Inf", -np.inf),
        ("NaN", np.nan),
        ("4.9e-324", 5e-324),
        ("\N{MINUS SIGN}2", -2.0),
        ("7 % a remark", 7.0),
    ],
)
def test_numbers_as_people_spell_them(load, word, value):
    assert_same(
        load("coordinate real general", f"1 2 2\n1 1 3\n1 2 {word}\n"), np.array([[3, value]])
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([2**53 + 1, -(2**63)], np.array([2**53 + 1, -(2**63)])),
        ([2**64 - 1, 1], np.array([2**64 - 1, 1], np.uint64)),
        (["1e3", "9007199254740993.0"], np.array([1000, 2**53 + 1])),
        (["1.5", 2], np.array([1.5, 2])),
        (["inf", -2], np.array([np.inf, -2])),
    ],
)
def test_an_integer_field_keeps_every_digit(load, words, expected):
    body = f"2 1\n{words[0]}\n" + "\n" * 70_000 + f"{words[1]}\n"
    assert_same(load("array integer general", body).ravel(), expected)


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("real general", "2 2 2\n1 1 1\n2 2 1,5\n", r"line 4 holds '1,5'.*decimal point"),
        ("real general", "2 2 1\n1 1 1.5 2.5\n", r"line 3 is '1 1 1.5 2.5'.*'row column value'"),
        ("real general", "2 2 1\n1 2.5\n", r"line 3 is '1 2.5'"),
        ("real general", "2 2 1\n1 1 1.5e\n", r"line 3 holds '1.5e'"),
        ("real general", "2 2 1\n1 1 1_0\n", r"line 3 holds '1_0'"),
        ("real general", "2 2 1\n1 1 1.5-2\n", r"line 3 holds '1.5-2'"),
        ("real general", "2 2 1\n0 1 1\n", r"line 3 has the index '0'.*counts from 1"),
        ("real general", "2 2 1\n1 3 1\n", r"line 3 has the index '3'.*from 1 to 2"),
        ("real general", "2 2 1\n1.5 1 1\n", r"line 3 has the index '1.5'"),
        ("real general", "2 2 3\n1 1 1\n", r"line 2 declares 3 entries and the file holds 1"),
        ("real general", "2 2 1\n1 1 1\n2 2 1\n", r"declares 1 entries and the file holds 2"),
        ("real general", "2 2\n1 1 1\n", r"line 2 is '2 2'; expected 'rows columns entries'"),
        ("real general", "% only a comment", r"before its size line"),
        ("pattern general", "2 2 1\n1 1 5\n", r"line 3.*the field is pattern"),
        ("complex general", "2 2 1\n1 1 5\n", r"line 3.*'row column real imaginary'"),
        ("real symmetric", "2 2 2\n1 2 5\n2 1 5\n", r"both \(2, 1\) and \(1, 2\).*general"),
        ("real symmetric", "2 3 0\n", r"expected a square"),
        ("real skew-symmetric", "2 2 1\n1 1 5\n", r"nonzero diagonal"),
        ("integer skew-symmetric", f"2 2 1\n2 1 {-(2**63)}\n", r"cannot hold the negatives"),
        ("integer general", f"2 2 2\n1 1 -1\n2 2 {2**64 - 1}\n", r"no one type holds"),
        ("real general symmetric", "1 1 0\n", r"line 1 is .*expected a banner"),
        ("real lopsided", "1 1 0\n", r"line 1 gives the symmetry as 'lopsided'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line_and_cause(load, kind, body, message):
    with pytest.raises(sk.FileFormatError, match=message):
        load(f"coordinate {kind}", body)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_line_numbers_carry_across_blocks(path, monkeypatch, newline):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 10_007)
    lines = ["%%MatrixMarket matrix array real general", "30000 1", *["1.25", ""] * 29_999, "oops"]
    path.write_bytes(newline.join(lines).encode())
    with pytest.raises(sk.FileFormatError, match=f"line {len(lines)} holds 'oops'"):
        sk.load(path)


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("coordinate real symmetric", "3 3 2\n2 1 5\n2 3 7", [[0, 5, 0], [5, 0, 7], [0, 7, 0]]),
        ("coordinate real skew-symmetric", "2 2 1\n2 1 5 ", [[0, -5], [5, 0]]),
        ("coordinate complex hermitian", "2 2 1\n2 1 1 2\n", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate complex symmetric", "2 2 1\n2 1 1 2\n", [[0, 1 + 2j], [1 + 2j, 0]]),
        ("coordinate real general % Müller's matrix", "1 1 1\n1 1 4\n", [[4]]),
        ("coordinate pattern general", "1 2 2\n1 2\n% again\n1 2\n", [[0, 2]]),
        ("coordinate real general", "2 1 1\n2.0e+00 1.0 4\n", [[0], [4]]),
        ("coordinate real hermitian", "2 2 1\n2 1 5\n", [[0, 5], [5, 0]]),
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1\n", [[1, 1], [1, 0]]),
        ("array real symmetric", "2 2\n1\n2\n3\n", [[1, 2], [2, 3]]),
        ("array real general", "3 0\n", [[], [], []]),
        ("array real general", "2 3\n1 2\n3 4\n5 6\n", [[1, 3, 5], [2, 4, 6]]),
        ("array real skew-symmetric", "3 3\n1\n2\n3\n", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
        ("array complex hermitian", "2 2\n1 0\n2 3\n4 0\n", [[1, 2 - 3j], [2 + 3j, 4]]),
    ],
)
def test_fields_and_symmetries(load, kind, body, expected):
    assert load(kind, body).tolist() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%%MatrixMarket MATRIX Coordinate REAL General\n1 2 1\n1 2 5", [[0, 5]]),
        ("  %%MatrixMarket matrix coordinate real general\n  1 2 1\n  1 2 5", [[0, 5]]),
        ("%MatrixMarket matrix coordinate real general\n1 2 1\n1 2 5", [[0, 5]]),
        ("%%MatrixMarket matrix array real general\n%%GraphBLAS type double\n1 2\n0\n5", [[0, 5]]),
        ("%%MatrixMarket vector array real general\n2\n0\n5", [0, 5]),
        ("%%MatrixMarket vector coordinate real general\n2 2\n2 1\n2 4", [[0], [5]]),
    ],
)
def test_other_banners_and_vectors(path, parser, text, expected):
    path.write_text(text)
    assert dense(sk.load(path)).tolist() == expected


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_compression_and_encoding_are_known_by_content(path, compress, encoding):
    text = "\r\n%%MatrixMarket matrix coordinate real general\r\n% Müller\r\n1 2 1\r\n1 2 2.5"
    path.write_bytes(compress(text.encode(encoding)))
    assert sk.load(path).toarray().tolist() == [[0, 2.5]]


def test_one_odd_line_in_a_large_file_is_not_misread(path, rng, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1 << 17)
    matrix = random_matrix(rng, (300, 300), format="coo")
    words = [repr(value) for value in matrix.data.tolist()]
    words[9_000], words[15_000] = "1.5D+02", "0.25-101"
    matrix.data[[9_000, 15_000]] = 150, 0.25e-101
    lines = [f"{i + 1} {j + 1} {word}" for i, j, word in zip(*matrix.coords, words, strict=True)]
    banner = "%%MatrixMarket matrix coordinate real general"
    path.write_text("\n".join([banner, f"300 300 {matrix.nnz}", *lines]))
    assert_same(sk.load(path), matrix)


@pytest.mark.parametrize("line", ["1 1 {}\n", " 1\t1 {} \r\n\r\n", "+1 1 +{}D0 % a note\r"])
def test_large_files_in_common_spellings_stay_on_the_fast_path(path, monkeypatch, line):
    monkeypatch.setattr(careful, "_parse_line", None)
    body = "".join(map(line.format, range(50_000)))
    path.write_bytes(f"%%MatrixMarket matrix coordinate real general\n1 1 50000\n{body}".encode())
    assert_same(sk.load(path).data, np.arange(50_000.0))


def parse_fast(words, field="real"):
    """The values of `words` by the compiled parser, or None if it gives up."""
    header = Header((len(words),), False, field, "general", len(words), 0)
    parsed = fast.parse_block("".join(f"{word}\n" for word in words).encode(), header)
    return parsed and parsed[0][0]


def test_the_compiled_parser_takes_exactly_the_ordinary_lines():
    ordinary = re.compile(rb" *(\+?0*1 +[+-]?(\d+\.?\d*|\.\d+)(d[+-]?\d+)? *)?(%.*)?")
    header = Header((1,), True, "real", "general", 1, 0)
    for start, length in [*((b"", k) for k in range(5)), (b"1 ", 3), (b"1 ", 4), (b"1 1", 4)]:
        for letters in itertools.product(b"1 .d-+%", repeat=length):
            line = start + bytes(letters)
            parsed = fast.parse_block(line + b"\n", header)
            assert bool(parsed) == bool(ordinary.fullmatch(line)), line
            if parsed:
                assert_same(parsed[0][1], careful.parse_block(line.decode(), 1, header)[1])


@pytest.mark.parametrize("style", ["{!r}", "{:.6e}", "{:.17g}", "{:.18e}", "{:.30e}", "{:f}"])
def test_the_compiled_parser_rounds_as_python_does(rng, style):
    values = rng.integers(2**64, size=20_000, dtype=np.uint64).view(float)
    values = [*values[np.isfinite(values)].tolist(), -0.0, 0.5, 1e23, 2.0**53 + 2, 2.0**-1022]
    words = [style.format(value) for value in values]
    assert parse_fast(words).tobytes() == np.array([*map(float, words)]).tobytes()


def test_the_compiled_parser_is_right_or_gives_up_beside_a_tie(rng):
    decided = 0
    for low in [*np.ldexp(rng.random(300), rng.integers(-1074, 1024, 300)), *2.0 ** np.r_[50:70]]:
        tie = (Decimal(low) + Decimal(np.nextafter(low, np.inf))) / 2
        for word in (f"{tie:.{digits}e}" for digits in (15, 16, 17, 18, 19, 25)):
            if (value := parse_fast([word])) is not None:
                decided += 1
                assert value.tolist() == [float(word)], word
    assert decided > 1000


@pytest.mark.parametrize(
    ("field", "fitting", "beyond"),
    [("integer", [2**63 - 1, 1 - 2**63], 2**63), ("unsigned-integer", [2**64 - 7], 2**64 + 1)],
)
def test_the_compiled_parser_wraps_no_integer_around(field, fitting, beyond):
    assert parse_fast(fitting, field).tolist() == fitting
    assert parse_fast([beyond], field) is None
    assert parse_fast([-beyond - 1], field) is None


def test_a_file_that_compresses_to_less_than_a_byte_an_entry(path):
    text = "%%MatrixMarket matrix coordinate pattern general\n2 2 600000\n" + "1 2\n" * 600_000
    path.write_bytes(gzip.compress(text.encode(), 1))
    assert sk.load(path).toarray().tolist() == [[0, 600_000], [0, 0]]


def test_a_missing_banner_is_not_taken_for_a_table(tmp_path):
    (tmp_path / "A.mtx").write_text("3 3 2\n1 1 1\n2 2 1\n")
    with pytest.raises(sk.FileFormatError, match="no banner"):
        sk.load(tmp_path / "A.mtx")


@pytest.mark.parametrize(
    ("symmetry", "body"), [("general", "2 3\n1 2 3\n4 5 6"), ("symmetric", "3 3\n1\n2 3\n4 5 6")]
)
def test_an_array_typed_by_rows_is_not_read_by_columns(load, symmetry, body):
    with pytest.raises(sk.FileFormatError, match=r"line \d is '.*', which looks like a row"):
        load(f"array real {symmetry}", body)


def test_a_banner_after_a_long_preamble_is_not_taken_for_a_comment(path):
    path.write_text("% licence\n" * 999 + "%%MatrixMarket matrix array real general\n1 1\n5 5\n")
    with pytest.raises(sk.FileFormatError, match="banner is far down"):
        sk.load(path)
