import pytest

from tests.distributed.jobs import Job


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    with Job(3, tmp_path_factory.mktemp("ranks")) as job:
        yield job
