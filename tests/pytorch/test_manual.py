"""The pages of the manual that need torch."""

import re

import pytest

from tests.helpers import HAS_GPU, ROOT
from tests.pytorch.oracle import ignoring_torchs_warnings

pytestmark = ignoring_torchs_warnings


@pytest.mark.parametrize("page", ["pytorch", "attention"] + ["cuda"] * HAS_GPU)
def test_the_manual_runs(page):
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {"__name__": __name__})
