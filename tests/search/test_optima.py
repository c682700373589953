"""Which local searches count as having reached the same optimum."""

from dataclasses import replace

import numpy as np
import pytest

from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.runs.run import Run
from pymc_gphmc.search.optima import is_reached_once, prune
from pymc_gphmc.state.local_search import LocalSearch, Stage


def search_at(place, logp, stage, width=1.0):
    position = np.full(2, float(place))
    centre = Evaluation(
        position, logp, Run(position, np.array([logp]), ((),), None, None, 0.0, "search")
    )
    return LocalSearch(position, centre, width * np.eye(2), position, stage=stage)


@pytest.mark.parametrize(("rise", "stage"), [(-5, Stage.ENDED), (60, Stage.DIFFERENCES)])
def test_a_search_far_above_a_plateau_does_not_join_it(rise, stage):
    plateau = search_at(0, 0.0, Stage.AWAITS_WALKERS)
    climbing = replace(search_at(5, rise, Stage.DIFFERENCES), goal=np.zeros(2))
    assert prune([plateau, climbing], None, None)[1].stage == stage


@pytest.mark.parametrize(
    ("place", "logp", "is_confirmed"),
    [(0.1, -4.0, True), (50, -1.0, True), (50, -10.0, False)],
    ids=["on its flank", "as high elsewhere", "lower elsewhere"],
)
def test_a_second_start_confirms_the_best_optimum(place, logp, is_confirmed):
    best = search_at(0, 0.0, Stage.AWAITS_WALKERS, width=0.1)
    other = search_at(place, logp, Stage.ENDED, width=0.1)
    assert is_reached_once([other, best], None) != is_confirmed
