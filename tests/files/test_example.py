import runpy
from pathlib import Path

import numpy as np
import pytest

import sparsekit as sk


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_pipeline_equals_scanpys_and_scanpy_goes_on_from_it(tmp_path):
    import scanpy as sc

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "file_pipeline.py"))
    source, target, image = (tmp_path / name for name in ("in.h5ad", "out.h5ad", "plot.png"))
    example["simulate"](source, cells=500, genes=1500, kinds=5)
    with sk.open(source, max_memory=1) as counts:
        example["pipeline"](counts, target, n_genes=200, k=4)
    example["plot"](target, image)
    assert image.stat().st_size > 10_000

    expected, found = sc.read_h5ad(source), sc.read_h5ad(target)
    expected = expected[expected.X.getnnz(axis=1) >= 200].copy()
    assert 300 < len(expected) < 500
    expected.X = expected.X.toarray()  # scanpy would compile kernels for a sparse one
    expected.X = np.log1p(1e4 * expected.X / expected.X.sum(axis=1, keepdims=True))
    sc.pp.highly_variable_genes(expected, n_top_genes=200, n_bins=1, subset=True)
    sc.pp.pca(expected, 4, svd_solver="full")
    assert found.obs_names.equals(expected.obs_names)
    assert found.var_names.equals(expected.var_names)
    np.testing.assert_allclose(found.X.toarray(), expected.X, rtol=1e-6)
    np.testing.assert_allclose(found.obsm["X_pca"], expected.obsm["X_pca"], atol=1e-3)
    np.testing.assert_allclose(found.varm["PCs"], expected.varm["PCs"], atol=1e-4)

    for cells in found, expected:
        sc.tl.score_genes(cells, found.var_names[:5], ctrl_size=5, n_bins=4)
    np.testing.assert_allclose(found.obs["score"], expected.obs["score"], atol=1e-5)
    sc.pp.pca(again := found.copy(), 4)
    np.testing.assert_allclose(again.obsm["X_pca"], found.obsm["X_pca"], atol=1e-3)
