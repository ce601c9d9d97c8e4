import importlib
import pkgutil

import experiments
from experiments.papers import claims, information
from hamtorch.support.intervals import Share


def test_every_experiment_imports():
    names = [module.name for module in pkgutil.walk_packages(experiments.__path__, "experiments.")]
    assert "experiments.papers.__main__" in names
    for name in names:
        assert importlib.import_module(name).__doc__


def test_verdicts_can_go_either_way():
    low, middle, high = (Share(mean, (mean - 0.03, mean + 0.03)) for mean in (0.2, 0.25, 0.5))
    assert [claims.sampled("", "", 0.41, 100, share).holds for share in (low, high)] == [
        False,
        True,
    ]
    assert [claims.at_least("", "", 0.27, share).holds for share in (low, middle)] == [False, True]
    ours = Share(0.933, (0.922, 0.944))
    verdicts = [claims.at_least("", "", 0.95, ours, sets).holds for sets in (100, 10_000, None)]
    assert verdicts == [True, False, False]
    assert [claims.near("", "", 100, ours).holds for ours in (106, 96)] == [False, True]
    pairs = (high, low), (low, high), (middle, low)
    assert [claims.above("", "", *pair).holds for pair in pairs] == [True, False, None]


def test_chapter_four_holds_and_writes_its_tables(tmp_path):
    assert [claim for claim in information.run(tmp_path, quick=True) if not claim.holds] == []
    assert len(list(tmp_path.glob("thesis-table-4.*.md"))) == 3
