"""Hand a vectorised blackbox the arguments of many calls at once."""

import time
from collections.abc import Hashable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished
from pymc_gphmc.execution.gather import call_here
from pymc_gphmc.execution.invocations import Invocation, prepared


def run_together(
    simulator: Any, points: Array, phase: str, jacobian: bool, n_parallel: int
) -> Finished:
    """Rehearse each call to learn its arguments, make all the invocations, and then finish it."""
    for first in range(0, len(points), n_parallel):
        began, chunk = time.perf_counter(), points[first : first + n_parallel]
        results = _invoke_all(_requests(simulator, chunk), n_parallel)
        seconds = (time.perf_counter() - began) / len(chunk)
        for index, point in enumerate(chunk, first):
            with prepared(results):
                run = call_here(simulator, point, phase, jacobian)
            yield index, replace(run, seconds=run.seconds + seconds)


def _requests(simulator: Any, points: Array) -> list[Invocation]:
    """Arguments that come from another blackbox's result are not known yet, and are left out."""
    requests = []

    def noting(invocation: Invocation) -> list[Array]:
        op, args, _ = invocation
        if op.box.is_vectorised and not any(np.isnan(arg).all() and arg.size for arg in args):
            requests.append(invocation._replace(args=[arg.copy() for arg in args]))
        return [np.full(shape, np.nan) for shape in op.shapes_at(args) or [()] * len(op.keys)]

    for point in points:
        simulator.dry_run(point, noting)
    return requests


def _invoke_all(requests: list[Invocation], n_parallel: int) -> dict[Hashable, list[Array]]:
    """An exception does not say which row raised it, so those rows are left to be called alone."""

    def kind(request: Invocation) -> tuple[str, list[tuple[int, ...]]]:
        return request.op.identity, [arg.shape for arg in request.args]

    results: dict[Hashable, list[Array]] = {}
    for _, group in groupby(sorted(requests, key=kind), kind):
        rows = list(group)
        for first in range(0, len(rows), n_parallel):
            batch = rows[first : first + n_parallel]
            try:
                answers = batch[0].op.invoke_rows(batch)
            except EvaluationError:
                raise
            except Exception:
                continue
            results |= {row.key: answer for row, answer in zip(batch, answers, strict=True)}
    return results
