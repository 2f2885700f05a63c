"""Labels, against what anndata and scanpy make of the same files."""

import gzip
import shutil
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from pandas.testing import assert_frame_equal

import sparsekit as sk
from sparsekit.cli import main
from tests.files.helpers import assert_same, put_arrays

COUNTS = np.float32([[1, 0, 2, 0], [0, 3, 0, 0], [4, 0, 5, 6]])  # cells × genes
CELLS, GENES = ["AAAC-1", "AAAG-1", "ß-1"], ["MT-CO1", "SEPT7", "007", "NA"]
IDS = [f"ENSG{number}" for number in range(4)]


def cells(prefix=""):
    obs = {
        "donor": pd.Categorical(["b", "a", "b"], ordered=True),
        "age": pd.array([30, None, 50], "Int64"),
        "note": ["=1+1", "", "é"],
        "kept": [True, False, True],
    }
    obs = pd.DataFrame(obs, pd.Index([prefix + name for name in CELLS], name="barcode"))
    return anndata.AnnData(sp.csr_matrix(COUNTS), obs, pd.DataFrame({"gene_ids": IDS}, GENES))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells().write_h5ad("cells.h5ad")


def convert(capsys, line):
    assert main(["convert", *line.split()]) == 0
    return capsys.readouterr().out


def assert_same_cells(path, expected):
    found = anndata.read_h5ad(path)
    assert_same(found.X, expected.X.astype(found.X.dtype))
    assert_frame_equal(found.obs, expected.obs)
    assert_frame_equal(found.var.sort_index(axis=1), expected.var.sort_index(axis=1))
    return found


def test_frames_follow_selection_and_transposition():
    scores, loadings = np.arange(4.0).reshape(2, 2), np.ones((3, 2))
    with sk.open("cells.h5ad") as F:
        view = F.select([2, 1], ["NA", "MT-CO1", "007"]).log1p()
        assert view.T.column_labels.tolist() == ["ß-1", "AAAG-1"]
        sk.save("out.h5ad", view, obsm={"X_pca": scores}, varm={"PCs": loadings})
        sk.save("turned.h5ad", view.T)
    expected = cells()[[2, 1], [3, 0, 2]].copy()
    expected.X = expected.X.log1p()
    found = assert_same_cells("out.h5ad", expected)
    assert_same(found.obsm["X_pca"], scores)
    assert_same(found.varm["PCs"], loadings)
    assert_same_cells("turned.h5ad", expected.T)


def test_each_element_has_the_labels_of_its_own_axes():
    data = cells()
    data.raw, data.obsp["near"], data.obsm["few"] = data, sp.eye_array(3, format="csr"), COUNTS
    data[:, :2].copy().write_h5ad("more.h5ad")
    for name, columns in (
        ("X", GENES[:2]),
        ("raw/X", GENES),
        ("obsp/near", CELLS),
        ("obsm/few", None),
    ):
        with sk.open("more.h5ad", name) as F:
            assert F.row_labels.tolist() == CELLS
            assert np.asarray(F.column_labels).tolist() == columns


def test_concatenation_matches_columns_by_name():
    other = cells("x")[:, [2, 0, 3, 1]].copy()
    other.obs, other.var["total"] = other.obs[["age"]].assign(batch=["u", "v", "w"]), [1, 2, 3, 4]
    other.X = other.X.tocsc()
    other.write_h5ad("other.h5ad")
    with sk.concatenate(map(sk.open, ["cells.h5ad", "other.h5ad"])) as both:
        assert both.row_labels.tolist() == [*CELLS, *other.obs_names]
        with pytest.warns(UserWarning, match=r"without total \(on which the files differ\)$"):
            sk.save("out.h5ad", both)
    found = anndata.read_h5ad("out.h5ad")
    assert_same(found.X, np.vstack([COUNTS, COUNTS]))
    assert found.var.to_dict("list") == {"gene_ids": IDS}
    assert found.obs.astype(object).where(found.obs.notna(), None).to_dict("list") == {
        "donor": ["b", "a", "b", None, None, None],
        "age": [30, None, 50] * 2,
        "note": ["=1+1", "", "é", None, None, None],
        "kept": [True, False, True, None, None, None],
        "batch": [None, None, None, "u", "v", "w"],
    }


def test_columns_that_cannot_be_matched_are_refused():
    sk.save("plain.h5", sp.csr_array(COUNTS))
    with sk.open("cells.h5ad") as F, sk.open("plain.h5") as plain:
        for parts, message in [
            ([F, plain], "only one has column labels"),
            ([F.select(columns=[0, 1]), F.select(columns=[0, 2])], "only one has column '007'"),
            ([F.select(columns=[0, 1, 1]), F.select(columns=[1, 0, 1])], "labels repeat"),
        ]:
            with pytest.raises(ValueError, match=message):
                sk.concatenate(parts)
        with pytest.raises(IndexError, match="0 columns are labelled 'CD4'"):
            F[:, ["NA", "CD4"]]


def test_labels_are_never_dropped_or_crossed_silently(monkeypatch):
    with sk.open("cells.h5ad") as F:
        with pytest.warns(UserWarning, match="without the labels"):
            sk.save("out.h5", F)
        with pytest.raises(ValueError, match="labels differ from the file's 'obs'"):
            sk.save("cells.h5ad", F.select([2, 1, 0]), "layers/other")
        with pytest.raises(ValueError, match=r"obsm/U has shape \(4,\); expected 3 rows"):
            sk.save("out.h5ad", F, obsm={"U": np.ones(4)})
        sk.save("cells.h5ad", F.log1p(), "layers/log")
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="obs/age.*install"):  # noqa: PT031
            patch.setitem(sys.modules, "anndata", None)
            sk.save("out.h5ad", F)
        unread = F.select([0])
    assert_same(anndata.read_h5ad("cells.h5ad").layers["log"], np.log1p(COUNTS))
    assert anndata.read_h5ad("out.h5ad").obs_names.tolist() == CELLS
    assert unread.row_labels.tolist() == CELLS[:1]
    with sk.open("cells.h5ad") as F:
        pass
    with pytest.raises(ValueError, match="is closed"):
        _ = F.row_labels


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_the_rest_of_a_file_follows_its_matrix_or_is_named(format):
    data = cells()
    data.X, data.layers["twice"], data.uns["run"] = data.X.asformat(format), 2 * data.X, {"seed": 1}
    data.obsm.update(spatial=np.arange(6.0).reshape(3, 2), U=COUNTS, table=data.obs[["kept"]])
    data.raw, data.varm["PCs"] = data, COUNTS.T
    data.write_h5ad("more.h5ad")
    with sk.open("more.h5ad") as F:
        sk.save("whole.h5ad", F.log1p())
        sk.save("more.h5ad", F, "layers/again")
        for number, (view, lost) in enumerate(
            [
                (F.select([2, 0, 2]), "layers, obsm/table, raw"),
                (F.select(columns=[3, 1]), "layers"),
                (F.T, "layers, obsm/spatial, obsm/table, raw, uns, varm"),
                (sk.concatenate([F, F]), "layers, obsm/spatial, obsm/table, raw, uns, varm"),
            ]
        ):
            with pytest.warns(UserWarning, match=f"without {lost}$"):
                sk.save(f"{number}.h5ad", view, obsm={"U": np.ones((view.shape[0], 1))})
    whole, genes = anndata.read_h5ad("whole.h5ad"), anndata.read_h5ad("1.h5ad")
    assert (whole.uns, genes.uns, genes.raw.shape) == (data.uns, data.uns, (3, 4))
    assert_same(whole.layers["twice"], 2 * COUNTS)
    assert_same(genes.varm["PCs"], COUNTS.T[[3, 1]])
    assert_same(sk.load("0.h5ad", "obsm/spatial"), data.obsm["spatial"][[2, 0, 2]])
    assert_same(sk.load("0.h5ad", "obsm/U"), np.ones((3, 1)))


def test_a_data_frame_in_obsm_stays_one():
    table = cells().obs.rename_axis(None)
    with sk.open("cells.h5ad") as F:
        for given in table, table.reset_index(drop=True):
            sk.save("out.h5ad", F, obsm={"table": given}, overwrite=True)
            assert_frame_equal(
                anndata.read_h5ad("out.h5ad").obsm["table"], table, check_names=False
            )
        with pytest.raises(ValueError, match="labels differ"):
            sk.save("other.h5ad", F, obsm={"table": cells("x").obs})
    with pytest.warns(UserWarning, match="without the labels of obsm/table"):
        sk.save("bare.h5ad", COUNTS, obsm={"table": table})


def test_categories_that_a_selection_empties_go():
    with sk.open("cells.h5ad") as F:
        sk.save("out.h5ad", F.select([0, 2]))
    assert_same_cells("out.h5ad", cells()[[0, 2]].copy())


def test_concatenation_changes_no_annotation():
    large = [2**60 + 1, 2**60 + 2, 2**60 + 3]
    frames = [
        pd.DataFrame({"id": large, "lane": [1, 2, 3], "kind": pd.Categorical([9, None, 10])}),
        pd.DataFrame({"lane": ["a", "b", "c"], "kind": pd.Categorical([2, 2, 9])}),
        pd.DataFrame({"barcode": ["x", "y", "z"]}),
    ]
    for number, frame in enumerate(frames):
        frame.index = pd.Index(CELLS, name=None if number else "barcode")
        anndata.AnnData(COUNTS, frame).write_h5ad(f"{number}.h5ad")
    with sk.concatenate(sk.open(f"{number}.h5ad") for number in range(3)) as F:
        sk.save("out.h5ad", F)
    with h5py.File("out.h5ad") as file:
        obs = anndata.io.read_elem(file["obs"])
    assert obs["kind"].cat.categories.tolist() == [9, 10, 2]
    assert obs.astype(object).where(obs.notna(), None).to_dict("list") == {
        "id": large + [None] * 6,
        "lane": [*"123abc", None, None, None],
        "kind": [9, None, 10, 2, 2, 9, None, None, None],
        "barcode": [None] * 6 + [*"xyz"],
    }


def test_rows_that_are_only_numbered_keep_their_annotations():
    data = anndata.AnnData(sp.csr_matrix(COUNTS), {"total": COUNTS.sum(1)})
    data.write_h5ad("numbered.h5ad")
    data.obs["total"] = data.obs["total"].values[::-1]
    data.write_h5ad("other.h5ad")
    with sk.open("numbered.h5ad") as F:
        sk.save("last.h5ad", F.select([1, 2]))
        for path, view, message in [
            ("numbered.h5ad", F.select([2, 0, 1]), "labels differ"),
            ("last.h5ad", F.select([0, 1]), "labels differ"),
            ("other.h5ad", F, "its column 'total' differs"),
        ]:
            with pytest.raises(ValueError, match=message):
                sk.save(path, view, overwrite=True)
        sk.save("numbered.h5ad", F.log1p(), overwrite=True)
        with pytest.warns(UserWarning, match="without obs/total$"):
            sk.save("cells.h5ad", F, "layers/more")
        with pytest.warns(UserWarning, match="without the labels"):
            sk.save("out.h5", F)


def test_pandas_objects_in_another_order_are_refused():
    obs = cells().obs
    with sk.open("cells.h5ad") as F:
        for use in (
            lambda frame: F.select(rows=frame["donor"] == "a"),
            lambda frame: F.scale(rows=frame["kept"]),
            lambda frame: sk.save("out.h5ad", F, obsm={"kept": frame[["kept"]]}),
        ):
            with pytest.raises(ValueError, match="labels in another order"):
                use(obs.sort_values("donor", ascending=False))
            use(obs)


def test_frames_lead_to_no_other_file():
    with h5py.File("secret.h5", "w") as secret, h5py.File("cells.h5ad", "a") as file:
        secret["kept"] = [7, 8, 9]
        del file["obs/kept"]
        file["obs/kept"] = h5py.ExternalLink("secret.h5", "kept")
    with sk.open("cells.h5ad") as F, pytest.raises(sk.FileFormatError, match="follow_external"):
        sk.save("out.h5ad", F)


def encoded(names):
    return np.array([name.encode() for name in names])


def cell_ranger(version):
    with h5py.File("source", "w") as file:
        group = put_arrays(file.create_group("matrix"), sp.csc_array(COUNTS.T))
        group["shape"], group["barcodes"], file["extra"] = (4, 3), encoded(CELLS), 1
        keys = ("genes", "gene_names") if version == 2 else ("features/id", "features/name")
        group[keys[0]], group[keys[1]] = encoded(IDS), encoded(GENES)


def loom():
    with h5py.File("source", "w") as file:
        file["matrix"], file["extra"] = COUNTS.T, 1
        file["row_attrs/Gene"], file["row_attrs/gene_ids"] = encoded(GENES), encoded(IDS)
        file["col_attrs/CellID"] = encoded([*CELLS[:2], "&#223;-1"])


def biom():
    with h5py.File("source", "w") as file:
        file.attrs.update({"shape": (4, 3), "format-version": (2, 1)})
        put_arrays(file.create_group("observation/matrix"), sp.csr_array(COUNTS.T))
        file["observation/ids"], file["observation/metadata/gene_ids"] = GENES, IDS
        file["sample/ids"], file["sample/metadata/extra"] = CELLS, np.ones((3, 2))


@pytest.mark.parametrize("write", [lambda: cell_ranger(2), lambda: cell_ranger(3), loom, biom])
def test_cells_in_columns_become_anndatas_rows(capsys, write):
    write()
    expected = anndata.AnnData(COUNTS, pd.DataFrame(index=CELLS), cells().var)
    with sk.open("source") as F:
        assert (F.row_labels.tolist(), F.column_labels.tolist()) == (GENES, CELLS)
        with pytest.raises(ValueError, match=r"save A\.T"):
            sk.save("out.h5ad", F.log1p())
    written, left_out = convert(capsys, "source out.h5ad").splitlines()
    assert "3 x 4" in written
    assert left_out in ("left out: extra", "left out: sample/metadata/extra")
    assert_same_cells("out.h5ad", expected)


def test_the_categories_of_anndata_0_7_are_found_by_their_address(capsys):
    with h5py.File("old.h5ad", "w") as file:
        file["X"] = COUNTS
        for key, names, columns in ("obs", CELLS, ["donor"]), ("var", GENES, []):
            file[f"{key}/_index"] = names
            file[key].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
            file[key].attrs.update({"_index": "_index", "column-order": columns})
        file["obs/__categories/donor"], file["obs/donor"] = ["a", "b"], np.int8([1, 0, 1])
        file["obs/donor"].attrs["categories"] = file["obs/__categories/donor"].ref
    convert(capsys, "old.h5ad out.h5ad")
    obs = pd.DataFrame({"donor": pd.Categorical(["b", "a", "b"])}, CELLS)
    assert_same_cells("out.h5ad", anndata.AnnData(COUNTS, obs, pd.DataFrame(index=GENES)))


def test_a_cell_ranger_folder(capsys, tmp_path):
    scipy.io.mmwrite("s1_matrix.mtx", sp.coo_array(COUNTS.T))
    (barcodes := tmp_path / "s1_barcodes.tsv").write_bytes(
        "\r\n".join([*CELLS, "", ""]).encode("utf-8-sig")
    )
    lines = "".join(f"{gene_id}\t{name}\n" for gene_id, name in zip(IDS, GENES, strict=True))
    (tmp_path / "s1_genes.tsv.gz").write_bytes(gzip.compress(lines.encode()))
    assert "left out" not in convert(capsys, ". out.h5ad")
    assert_same_cells("out.h5ad", anndata.AnnData(COUNTS, pd.DataFrame(index=CELLS), cells().var))
    assert "barcodes" in convert(capsys, ". out.h5").partition("left out")[2]
    barcodes.write_text("\n".join(["barcode", *CELLS]), "utf-8")
    assert "there are 4 lines; expected 3" in convert(capsys, ". short.h5ad")
    barcodes.write_text("\n".join(f"{number};{name}" for number, name in enumerate(CELLS)), "utf-8")
    assert "expected tabs" in convert(capsys, ". semicolons.h5ad")


def test_convert_keeps_all_of_an_anndata_file_or_names_it(capsys):
    data = cells()
    data.raw, data.layers["twice"], data.uns["run"] = data, 2 * data.X, {"seed": 1}
    data.write_h5ad("more.h5ad")
    assert "left out" not in convert(capsys, "more.h5ad out.h5ad --sparse-format csc")
    found = assert_same_cells("out.h5ad", data)
    assert (found.X.format, found.uns, found.raw.shape) == ("csc", data.uns, (3, 4))
    assert_same(found.layers["twice"], 2 * COUNTS)
    assert convert(capsys, "more.h5ad out.h5").endswith("left out: layers, obs, raw, uns, var\n")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "file",
    [
        "10x_v2.h5",
        "10x_v3.h5",
        "10x_v3_visium.h5",
        "anndata_0.7.8.h5ad",
        "anndata_0.11.4_example.h5ad",
    ],
)
def test_other_programs_files(capsys, data_dir, file):
    import scanpy

    shutil.copy(data_dir / "hdf5" / file, file)
    convert(capsys, f"{file} out.h5ad")
    expected = (scanpy.read_10x_h5 if "10x" in file else anndata.read_h5ad)(file)
    assert_same_cells("out.h5ad", expected)
