import numpy as np
import pandas as pd
import pytest

import sparsekit as sk
from tests.files.helpers import assert_same, random_values

VECTOR = [1.5, -2.0, 300.0]
COLUMNS = [[1.5, 4.0], [-2.0, 5.25], [300.0, 6.0]]


@pytest.fixture
def load(path):
    def load(text, encoding="utf-8", **options):
        path.write_bytes(text.encode(encoding))
        return sk.load(path, **options).tolist()

    return load


@pytest.mark.parametrize(
    "text",
    [
        "1.5\n-2\n300\n",
        "\ufeff1.5\r\n-2\r\n3e2",
        "\n1.5\r\r\n-2\r\r\n300\r\r\n",
        "1.5\n-2\n\n# roof\n300\n\n\n",
        "place,b\nroof,1.5\n,\nwall,-2\n\nbase,300\n",
        "1.5\r-2\r3D+02\r",
        "1.5 -2 300",
        "1.5, -2, 300",
        "1,5;-2;300",
        "[1.5, -2, 300]",
        "[  1.5 -2.\n 300. ]",
        "[1.5; -2; 300];",
        "date,b\n2024-01-13,1.5\n2024-01-14 08:00,-2\n2024-01-15,300\n",
        "b,fixed\n1.5,True\n-2,False\n300,False\n",
        'place,load\nroof,1.5\n"wall, east; 32 °C",-2\n3rd floor,300\n',
        'b,note\n1.5,"two\n# lines, ""quoted"""\n-2,a; b\n300,5" pipe\n',
        "place load\nroof 1.5\nwall -2\nbase 300\n",
        ",b\nroof,1.5\nwall,-2\nbase,300\n",
        "b\n1.5\n-2\n300\n",
        "PK1 stress\n1.5\n-2\n300\n",
        "Load case 3\n\nforce (kN)\n1,5\n-2\n300\n",
        "# from the model\n+1.5 # first\n\N{MINUS SIGN}2\n% halfway\n300\n",
        '"b"\n"1,5"\n"-2"\n"300"\n',
        ";b;\n;1,5;\n;-2;\n;300;\n;;\n",
        "1.5,\n-2,\n300,\n",
        "b,note\n1.5,measured\n-2,\n300,case 2\n",
        ",0\n0,1.5\n1,-2\n2,300\n",
        '"","x"\n"1",1.5\n"2",-2\n"3",300\n',
        '"x"\n"1" 1.5\n"2" -2\n"3" 300\n',
    ],
)
def test_a_vector_as_people_save_it(load, text):
    assert load(text) == VECTOR


@pytest.mark.parametrize(
    "text",
    [
        "1.5 4\n-2   5.25\n 300\t6\n",
        "1.5,4\n\n-2,5.25\n300,6\n,\n",
        "a,b\r\n1.5, 4\r\n-2, 5.25\r\n300, 6\r\n",
        "a;b\n1,5;4\n-2;5,25\n300;6\n",
        "sep=;\n1.5;4\n-2;5.25\n300;6\n",
        "1,5\t4\n-2\t5,25\n300\t6\n",
        "1,5 4\n-2 5,25\n300 6\n",
        '"1,5",4\n-2,"5,25"\n300,6\n',
        "[[1.5, 4], [-2, 5.25], [300, 6]]",
        "[[  1.5   4.  ]\n [ -2.    5.25]\n [300.    6.  ]]",
        "[1.5 4; -2 5.25;\n 300 6]",
    ],
)
def test_columns_as_people_save_them(load, text):
    assert load(text) == COLUMNS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_encodings(load, encoding):
    assert load("Kräfte\n1.5\n-2\n300\n", encoding) == VECTOR


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.234,5;2\n3;4", [[1234.5, 2], [3, 4]]),
        ('"1,234.5"\n2', [1234.5, 2]),
        ("1,234.5\n2", [1234.5, 2]),
        ("1\xa0234,5\n2", [1234.5, 2]),
        ("0,125;1,250", [0.125, 1.25]),
        ("a,b\n-1,5\n2,25", [[-1, 5], [2, 25]]),
        ("b\n1,5\n2,25", [1.5, 2.25]),
        ("1,-5\n3,25", [[1, -5], [3, 25]]),
        ("1,2,3", [1, 2, 3]),
        ("[1, 2,\n 3, 4]", [1, 2, 3, 4]),
        ("1+2j\n(3-4j)\n5i\n6", [1 + 2j, 3 - 4j, 5j, 6]),
        ("1 + 2i\n3 - 4i", [1 + 2j, 3 - 4j]),
        ("inf\n-Infinity", [np.inf, -np.inf]),
        ("7", [7]),
        ("15\n1.125", [15, 1.125]),
        ("-1 1.500\n-2 2.250", [[-1, 1.5], [-2, 2.25]]),
        ('Loads\n""\nb\n1.5\n2', [1.5, 2]),
        ("0\n1.5\n2", [0, 1.5, 2]),
        ("[3.0, -4j]", [3, -4j]),
        ("1 234\n3 345", [[1, 234], [3, 345]]),
        ("1 000\t2 000,5\n3 000\t4", [[1000, 2000.5], [3000, 4]]),
        ("1 2 3\n4 5 6\n7 8 9", [[1, 2, 3], [4, 5, 6], [7, 8, 9]]),
        (",b\n0,1.5", [1.5]),
        ("1.5,2 # a; b\n3,4", [[1.5, 2], [3, 4]]),
        ("b\n-----\n1\n2", [1, 2]),
        ("b,note\n1,-\n2,checked", [1, 2]),
        ("b\tnote\n1.5\tcase 2\n2.5\tcase 3", [1.5, 2.5]),
        ("1 + 2i\t 3\n4 \t5", [[1 + 2j, 3], [4, 5]]),
        ("1 2\t3\ninf 5\t6", [[1, 2, 3], [np.inf, 5, 6]]),
    ],
)
def test_forms_that_settle_themselves(load, text, expected):
    assert load(text) == expected


@pytest.mark.parametrize(
    ("text", "with_point", "with_comma"),
    [
        ("\n1,5\n2,25", [[1, 5], [2, 25]], [1.5, 2.25]),
        ("b\n1,250;2", [1250, 2], [1.25, 2]),
        ("Force, kN\n1,5\n2,5", [[1, 5], [2, 5]], [1.5, 2.5]),
        ("7\n1,250", [7, 1250], [7, 1.25]),
        ("a;b\n1.250;2.500", [1.25, 2.5], [1250, 2500]),
    ],
)
def test_an_ambiguous_mark_is_an_error_until_the_caller_says(load, text, with_point, with_comma):
    with pytest.raises(sk.FileFormatError, match=r"line 2.*decimal='\.' or ','"):
        load(text)
    assert load(text, decimal=".", index=False) == with_point
    assert load(text, decimal=",") == with_comma


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.O\n2\n", r"line 1 holds '1.O'"),
        ("1\n2\nTotal\n", r"line 3 holds 'Total'"),
        ("#N/A\n1\n2\n", r"line 1 holds '#N/A'"),
        ("b\nNA\n1\n", r"line 2 holds 'NA'"),
        ("1;2\n3;\n5;6", r"line 2 has nothing in column 2"),
        ("```csv\n1;2\n3;4\n```", r"line 4 holds '```'; expected numbers.* Remove the line"),
        ("1 2\n3 4 5", r"line 1 has nothing in column 3"),
        ("1,5;2.5", r"line 1 holds '2.5'; expected a number with a decimal comma"),
        ("only words\n", r"no line has a number"),
        ("b\nabout 1.5\n2\n", r"line 2 is 'about 1.5', which may be a heading or a mistyped row"),
        ("~1\n2\n", r"line 1 is '~1', which may be"),
        ("l,5\n2,6.5\n", r"line 1 is 'l 5', which may be"),
        ("a,b\n1.5,$2.5\n", r"line 2 holds '\$2.5'"),
        ("", r"the file is empty"),
        ("unknown\n1\n2", r"line 1 holds 'unknown'"),
        ("b\n#NA\n1", r"line 2 holds '#NA'"),
        ("b\n.\n1", r"line 2 holds '.'"),
        ("1.5\n\n2", r"line 2 is empty.*missing value"),
        (";b;\n;1,5;\n;;\n;-2;\n", r"line 3 is empty.*missing value"),
        ("b\nn.a.\n1", r"line 2 holds 'n.a.'"),
        ("node,load\n1,30.5", r"values or row numbers"),
        ("\x80\x04junk\n1\n2", r"of no known kind"),
        ("b\n<NA>\n1", r"line 2 holds '<NA>'"),
        ("b\n-\n1", r"line 2 holds '-'"),
        ("b\nErr:502\n1", r"line 2 holds 'Err:502'"),
        ("1\n#¡DIV/0!\n2", r"line 2 holds '#¡DIV/0!'"),
        ("1\n#N/D\n2", r"line 2 holds '#N/D'"),
        ("A =\n\n 1.0e+03 *\n\n 1.5\n 2.5", r"line 5 has nothing in column 2"),
        ("1 234,5\n2 345,5", r"line 1.*a blank may lie inside a number"),
        ("1 250\n2 000", r"line 2.*a blank may lie inside a number"),
        ("1 +2i\n3 -4i", r"line 1.*a blank may lie inside a number"),
        ("1\t\t3\n4\t 5\t", r"line 1 has nothing in column 2"),
        ("1\t2 + 3i\t\n2\t\t5", r"line 1 has nothing in column 3"),
        ("1.5;;3", r"line 1 has nothing in column 2"),
        ("[1 2\n 3 4]", r"list is unclear"),
        ("[0 1 ... 8 9]", r"list is unclear"),
        ("[1 - 2]", r"list is unclear"),
        ("[1. +2.j]", r"list is unclear"),
        ("[1, 2; 3]", r"list is unclear"),
        ("[1, 2, 3", r"list is unclear"),
        ("node,axis,b\n1,x,1.5\n1,y,2\n2,x,0\n2,y,3", r"values or row numbers"),
        ("load,node\n5.5,1\n6.5,2", r"values or row numbers"),
        ("2020,2025\n1.5,2.5\n3.5,4.5", r"header=True or False"),
        ("a,b\n1.5,2024-05-01\n2.5,2024-05-02", r"line 2 holds '2024-05-01'"),
        ("[[[1, 2]], [[3, 4]]]", r"list is unclear"),
        ('b,note\n1,"open\n2,x\n', r"line 2 .* check its quotes"),
        ("roof,1.5\nwall,2.5", r"line 1 holds 'roof'.*labels under a heading \(header=True"),
        ("a,b\n2.5 kN,1.5\n3 kN,2", r"line 2 holds '2.5 kN'"),
        ("place,load\nroof,\nwall,1.5\nbase,2", r"line 2 holds 'roof'"),
        ("load,place\n,roof\n,wall\n1.5,base", r"line 2 holds 'roof'"),
        ("place load\nroof\nwall 1.5\nbase 2", r"line 2 holds 'roof'"),
        ("place,load\nroof,1.5\nwall,2\nTotal,3.5", r"line 4 holds 'Total 3.5'.*no total"),
        ("a\tb\n-15\t4\n-2\t1.250", r"line 3 holds '1.250', whose mark may be"),
        ("4\n" * 600 + "1.250", r"line 601 holds '1.250', whose mark may be"),
        ("3\nwater\nO 0 0 0\nH 0 1 0.5\nH 0 -1 0.5", r"line 1 is '3', which may be a heading"),
        ("0\n5\n6\n7", r"header=True or False"),
        ("2019,2020\n1.5,2.5\n3.5,4.5", r"header=True or False"),
        ("2\n1.5\n2.5", r"a size"),
        ("600\n" + "1.5\n" * 600, r"a size"),
        ("1 1 2.0\n2 1 -1.0", r"value of a sparse matrix"),
        ("i,j,v\n0,0,2\n1,0,-1", r"value of a sparse matrix"),
        ("1.0e+00 1.0e+00 2.5e+00\n7.0e+00 1.0e+00 1.0e+00", r"value of a sparse matrix"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(load, text, message):
    with pytest.raises(sk.FileFormatError, match=message):
        load(text)


@pytest.mark.parametrize("cell", ["1", "1 ", " ", "1,", " # ", "1.", "+ ", '" ', "#A", "1 +1"])
def test_a_long_bad_cell_is_refused_in_linear_time(load, cell):
    """In quadratic time, this takes minutes for each."""
    with pytest.raises(sk.FileFormatError):
        load(f'1.5\n1{cell * 200_000}x"\n')


@pytest.mark.parametrize("rows", [6, 2000])
def test_what_numpy_and_pandas_write(path, rng, rows):
    array = random_values(rng, 2 * rows, complex).reshape(rows, 2)
    np.savetxt(path, array, header="u v")
    assert_same(sk.load(path), array)
    for options in ({}, {"sep": ";", "decimal": ","}, {"sep": "\t"}):
        pd.DataFrame(array.real).to_csv(path, **options)
        assert_same(sk.load(path), array.real)


@pytest.mark.parametrize(("separator", "newline"), [(" ", "\n"), (",", "\r\n"), (";", "\n")])
def test_a_long_table_is_held_to_the_same_rules(load, separator, newline):
    text = newline.join(["Kräfte", "", *[f"0.5{separator}{-k}" for k in range(5000)], ""])
    expected = [[0.5, -k] for k in range(5000)]
    assert load(text) == expected
    assert load(f"{text}1D2{separator}3") == [*expected, [100, 3]]
    with pytest.raises(sk.FileFormatError, match="line 5003 holds '1_0'"):
        load(f"{text}1_0{separator}3")


@pytest.mark.parametrize("titles", ["", "Model 1.5\r\n\r\na;b\r\n"])
def test_an_ambiguous_mark_far_down_is_an_error_too(load, titles):
    text = titles + "0;0\r\n" * 5000 + "-1.250;2\r\n"
    with pytest.raises(sk.FileFormatError, match=r"'-1.250', whose mark may be"):
        load(text)
    assert load(text, decimal=".")[-1] == [-1.25, 2]
    assert load(text, decimal=",")[-1] == [-1250, 2]
    assert load(f"{text}0.5;3")[-2:] == [[-1.25, 2], [0.5, 3]]


@pytest.mark.parametrize("banner", ["", "%%Matrix Market matrix coordinate real general\n"])
@pytest.mark.parametrize("n", [2, 3000])
def test_matrix_market_without_a_sound_banner_is_not_taken_for_a_table(load, banner, n):
    text = f"{banner}{n} {n} {n}\n" + "".join(f"{k} {k} 1.5\n" for k in range(1, n + 1))
    with pytest.raises(
        sk.FileFormatError, match=rf"line {1 + bool(banner)} is '{n} {n} {n}'.*banner"
    ):
        load(text)
    assert load(text, index=False)[:2] == [[n, n, n], [1, 1, 1.5]]


@pytest.mark.parametrize(
    "array", [[[1, 1, 2.5], [2, 1, 3]], [[0, 1], [1, 7]], [0, 5, 6], [2, 1.5, 3]]
)
def test_what_is_saved_reads_in_one_way(tmp_path, array):
    sk.save(tmp_path / "A.csv", array)
    assert sk.load(tmp_path / "A.csv").tolist() == array


@pytest.mark.parametrize(
    "text",
    [
        "node,load\n3,300\n1,1.5\n2,-2",
        "Knoten;Last\n101;1,5\n205;-2\n310;300",
        "1 1.5\n2 -2\n3 300",
        ",node,load\n0,7,-2\n1,5,1.5\n2,9,300",
        "id,load\n1.0,1.5\n2.0,-2\n3.0,300",
        "load,node\n300,310\n1.5,101\n-2,205",
        "load,dof\n-2,1\n1.5,0\n300,2",
    ],
)
def test_row_numbers_under_any_title_are_not_taken_for_values(load, text):
    with pytest.raises(sk.FileFormatError, match="index=False or True"):
        load(text)
    assert load(text, index=True) == VECTOR
    assert np.ndim(load(text, index=False)) == 2


@pytest.mark.parametrize("rows", [3, 3000])
def test_row_numbers_without_a_title_are_not_taken_for_values(load, rows):
    frame = pd.DataFrame({"b": np.arange(rows) + 0.5})
    as_r_writes = "b\n" + "".join(f"{k + 1} {k}.5\n" for k in range(rows))
    for text in frame.to_csv(sep=" "), frame.to_string(), as_r_writes:
        with pytest.raises(sk.FileFormatError, match=r"line 2 .* values or row numbers"):
            load(text)
        assert load(f"index {text}") == frame.b.tolist()
        assert np.shape(load(text, index=False)) == (rows, 2)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("at", [0, 1, 4999])
def test_an_empty_cell_in_a_single_column_is_not_a_blank_line(load, at, header):
    column = pd.Series(np.arange(5000) + 0.5, name="b")
    column[at] = np.nan
    with pytest.raises(sk.FileFormatError, match=f"line {at + 1 + header} has nothing in column 1"):
        load(column.to_csv(index=False, header=header))


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("at", [0, 1, 4000])
def test_a_row_of_missing_values_does_not_shorten_a_table(load, at, separator):
    frame = pd.DataFrame(np.full((5000, 2), 0.5), columns=["u", "v"])
    frame.iloc[at] = np.nan
    with pytest.raises(sk.FileFormatError, match=f"line {at + 2} is empty.*missing value"):
        load(frame.to_csv(index=False, sep=separator))


@pytest.mark.parametrize("at", [1, 2, 4999])
def test_an_empty_cell_as_a_spreadsheet_saves_it_does_not_shorten_a_column(load, at):
    lines = ["b", *["0.5"] * 5000]
    lines[at] = ""
    with pytest.raises(sk.FileFormatError, match=f"line {at + 1} is empty.*missing value"):
        load("\r\n".join(lines))


@pytest.mark.parametrize("banner", ["", "%%MatrixMarket matrix array real general\n60 1\n"])
@pytest.mark.parametrize("style", ["{:.18e}", "{:.6f}"])
def test_a_cut_inside_the_last_number_shows_in_a_fixed_form(load, rng, banner, style):
    words = [*map(style.format, rng.normal(size=60))]
    text = banner + "\n".join(words)
    assert np.ravel(load(text)).tolist() == [*map(float, words)]
    for cut in range(1, len(words[-1])):
        with pytest.raises(sk.FileFormatError, match="seems truncated"):
            load(text[:-cut])
    assert np.ravel(load(f"{text[:-1]}\n"))[-1] == float(words[-1][:-1])


def test_the_shortest_digits_may_end_a_file(load):
    assert load("0.1234\n0.2345\n0.3456\n0.4567\n0.5")[-1] == 0.5


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3000, 2)])
def test_pandas_column_numbers_are_not_taken_for_values(load, rng, shape):
    array = rng.normal(size=shape)
    text = pd.DataFrame(array).to_csv(index=False)
    with pytest.raises(sk.FileFormatError, match=r"line 1.*header=True or False"):
        load(text)
    assert load(text, header=True) == array.tolist()
    assert load(text, header=False)[1:] == array.tolist()
    with pytest.raises(TypeError, match="header is 0"):
        load(text, header=0)


@pytest.mark.parametrize("rows", [[2, 1, 0], [0, 2]])
def test_row_numbers_after_a_sort_or_a_filter_are_not_taken_for_values(load, rows):
    with pytest.raises(sk.FileFormatError, match=r"values or row numbers"):
        load(pd.Series(VECTOR)[rows].to_csv())


@pytest.mark.parametrize("sign", [1, -1])
def test_integers_that_would_come_back_rounded_are_refused(tmp_path, sign):
    sk.save(tmp_path / "exact.csv", np.array([1, sign * 2**53]))
    assert sk.load(tmp_path / "exact.csv").tolist() == [1, sign * 2**53]
    with pytest.raises(ValueError, match=r"beyond 2\*\*53"):
        sk.save(tmp_path / "rounded.csv", np.array([1, sign * (2**53 + 1)]))
    assert not (tmp_path / "rounded.csv").exists()
