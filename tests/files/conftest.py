import h5py
import pytest


@pytest.fixture
def path(tmp_path):
    """A name whose suffix says nothing, since files are known by their content."""
    return tmp_path / "matrix"


@pytest.fixture
def h5(tmp_path):
    with h5py.File(tmp_path / "open.h5", "w") as file:
        yield file
