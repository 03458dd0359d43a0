import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_regret_curves_example(capsys):
    leader, *regularized = runpy.run_path(EXAMPLES / "regret_curves.py")["learners"].values()
    assert leader.average_regret > 0.4
    assert all(each.average_regret <= each.average_bound < 0.2 for each in regularized)
    assert "T = 1024" in capsys.readouterr().out


def test_smooth_boosting_example(capsys):
    runpy.run_path(EXAMPLES / "smooth_boosting.py")
    plain, smooth = map(float, re.findall(r"error ([\d.]+)%", capsys.readouterr().out))
    assert smooth < 0.6 * plain
