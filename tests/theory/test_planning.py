import re

import pytest

from hamtorch.theory import design, recall_probability


def test_the_thesis_cutoffs_and_minima():
    cutoffs = [design(10, 0.94, size, method="thesis").min_weight for size in range(125, 501, 25)]
    assert cutoffs == [2] + [4] * 5 + [6] * 10
    minima = [
        design(count, 0.95, method="thesis", size_step=25).connections for count in (10, 20, 30)
    ]
    assert minima == [7392, 35926, 89026]


def test_the_refined_design_beats_the_thesis_and_holds_in_simulation():
    plan = design(10, 0.95, confirm=True, trials=10_000)
    assert plan.connections <= 5000
    assert plan.simulation.recall >= 0.95
    assert plan.simulation.connections == pytest.approx(plan.connections, rel=0.002)
    assert all(
        other.recall >= 0.95 and other.connections >= plan.connections
        for other in plan.alternatives
    )


@pytest.mark.parametrize(
    ("count", "recall", "flips"), [(4, 0.9, 0), (7, 0.99, 3), (6, 0.999999, 0)]
)
def test_no_smaller_network_would_do(count, recall, flips):
    plan = design(count, recall, flips=flips)
    assert plan.recall >= recall
    assert all(
        recall_probability(size, count, plan.min_weight, flips) < recall
        for size in range(plan.size - 12, plan.size)
    )


def test_an_impossible_size_is_told_what_would_do():
    with pytest.raises(ValueError, match="would do") as caught:
        design(10, 0.95, size=50)
    needed = int(re.search(r"size (\d+) would do", str(caught.value))[1])
    assert design(10, 0.95, size=needed).recall >= 0.95
    with pytest.raises(ValueError, match="cannot reach"):
        design(10, 0.95, size=needed - 1)


@pytest.mark.parametrize("recall", [0, 1, 95])
def test_recall_must_be_a_share(recall):
    with pytest.raises(ValueError, match="recall must be a number above 0 and below 1"):
        design(10, recall)
