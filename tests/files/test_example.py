import runpy
from pathlib import Path

import anndata
import numpy as np


def test_the_pipeline_equals_the_same_work_in_memory(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "file_pipeline.py"))
    source, target = tmp_path / "counts.h5ad", tmp_path / "normalised.h5ad"
    example["simulate"](source, cells=4000)
    example["main"]([str(source), str(target)])

    counts, result = anndata.read_h5ad(source).X.toarray(), anndata.read_h5ad(target)
    depth = counts.sum(axis=1)
    kept = depth > np.quantile(depth, 0.1)
    expected = np.log1p(1e4 * counts[kept] / depth[kept, None])
    np.testing.assert_allclose(result.X.toarray(), expected, rtol=1e-6)
    singular_values = np.linalg.svd(expected, compute_uv=False)[:2]
    np.testing.assert_allclose(
        np.linalg.norm(result.obsm["X_svd"], axis=0), singular_values, rtol=1e-5
    )
