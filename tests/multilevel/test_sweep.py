import json
from dataclasses import asdict

import numpy as np
import pytest
from scipy.optimize import OptimizeResult

from hamtorch import multilevel
from hamtorch.maths import solver
from hamtorch.multilevel import capacity, sweep
from hamtorch.support.case import Case


def test_an_axis_may_be_one_value_or_numpys():
    expected = sweep([7], [7], [4], [50], trials=20)
    assert sweep(7, 7, 4, 50, trials=20) == sweep(7, 7, (-2, -1, 1, 2), 50, trials=20) == expected
    found = sweep(
        np.int8(7),
        np.array([7], np.int8),
        np.array([4]),
        np.float32(50),
        np.int16(20),
        np.uint8(0),
        limits=np.full(3, 100, np.int8),
    )
    assert json.dumps(asdict(found[0])) == json.dumps(asdict(expected[0]))


def test_a_case_holds_pythons_numbers():
    case = Case(np.int32(100_000), np.int32(100), np.float32(2), np.int8(1), np.int8(2))
    assert case.possible_inputs == 4_999_950_000
    assert json.dumps(asdict(case)) == json.dumps(asdict(Case(100_000, 100, 2.0, 1, 2)))


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (([7, 2001], 7, 4), "size must be a whole number from 2 to 2,000"),
        (([7, 2], 7, 4), "cannot draw 7 patterns of size 2"),
        ((7, 7, [4, (0.5, 1)]), "needs integer levels"),
        ((7, 7, [4, (-1e6, 1e6)]), "too large for exact arithmetic"),
        ((7, 7, 4, [50, (0, 1)]), "4 levels need 3 thresholds"),
    ],
)
def test_a_sweep_checks_its_last_case_before_running_its_first(axes, cause, monkeypatch):
    monkeypatch.setattr(capacity, "distinct_patterns", lambda *_, **__: pytest.fail("a case ran"))
    with pytest.raises(ValueError, match=cause):
        sweep(*axes)


@pytest.mark.parametrize("status", [1, 2, 4])
def test_a_failure_of_the_solver_is_not_a_verdict_on_the_patterns(status, monkeypatch):
    failure = OptimizeResult(status=status, x=None, message="numerical trouble")
    monkeypatch.setattr(solver, "milp", lambda *_, **__: failure)
    with pytest.raises(solver.SolverError, match=r"HiGHS solver failed.*numerical trouble"):
        multilevel.store([[1, -1, 1], [-1, -1, -1]])
