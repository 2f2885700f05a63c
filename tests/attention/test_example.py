import runpy

from tests.helpers import ROOT


def test_the_model_learns_what_only_attention_can_tell_it(capsys):
    runpy.run_path(str(ROOT / "examples" / "train_attention.py"))["main"](["--steps", "50"])
    first, *_, last = (line.split() for line in capsys.readouterr().out.splitlines()[-5:])
    assert float(first[3]) > 3
    assert float(last[3]) < 0.2
