import json
import sys
from typing import NamedTuple

import pytest

from sparsekit.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def assert_refused(self, message):
        assert (self.status, self.err.count("\n")) == (2, 1), self.err
        assert message in self.err


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, terminal=False):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal, raising=False)
        try:
            status = main([*line.split(), *map(str, more)])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
