"""Hand a vectorised blackbox the arguments of many calls at once."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import update_wrapper
from itertools import groupby
from typing import Any

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.simulator.calls import invocation_key, prepared
from pymc_gphmc.simulator.errors import EvaluationError, ResultError
from pymc_gphmc.simulator.routine import Routine
from pymc_gphmc.simulator.runs import Finished, call_simulator


def one_row(gradient: Callable[..., Any]) -> Callable[..., Any]:
    """A vectorised gradient, as a function of one call's arguments."""

    def unbatched(*args: Array) -> Any:
        parts = gradient(*(arg[None] for arg in args))
        if not isinstance(parts, list | tuple):
            return parts[0]
        return [None if part is None else part[0] for part in parts]

    return update_wrapper(unbatched, gradient)


def call_on_rows(routine: Routine, rows: Sequence[Sequence[Array]]) -> Any:
    """Stack each argument along a new first axis, and check that the result has that axis too."""
    values = routine(list(map(np.stack, zip(*rows, strict=True))))
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    if not np.iterable(values) or len([*values]) != len(rows):
        raise ResultError(
            f"{routine.name} is vectorized, and was given {len(rows)} rows. It must return as many "
            f"along its first axis, not {values!r:.80}."
        )
    return values


def run_together(simulator: Any, points: Array, phase: str, jacobian: bool, width: int) -> Finished:
    """Rehearse each call to learn its arguments, make all the invocations, and then finish it."""
    for first in range(0, len(points), width):
        began, chunk = time.perf_counter(), points[first : first + width]
        results = _invoke_all(_requests(simulator, chunk), width)
        seconds = (time.perf_counter() - began) / len(chunk)
        for index, point in enumerate(chunk, first):
            with prepared(results):
                run = call_simulator(simulator, point, phase, jacobian)
            yield index, replace(run, seconds=run.seconds + seconds)


def _requests(simulator: Any, points: Array) -> list[tuple[Any, Sequence[Array]]]:
    """Arguments that come from another blackbox's result are not known yet, and are left out."""
    requests: list[tuple[Any, Sequence[Array]]] = []

    def noting(op: Any, args: Sequence[Array]) -> Array:
        if op.is_vectorised and not any(np.isnan(arg).all() and arg.size for arg in args):
            requests.append((op, [arg.copy() for arg in args]))
        return np.full(op.shape_at(args) or (), np.nan)

    for point in points:
        simulator.rehearse(point, noting)
    return requests


def _invoke_all(requests: list[tuple[Any, Sequence[Array]]], width: int) -> dict[Hashable, Array]:
    """An exception does not say which row raised it, so those rows are left to be called alone."""

    def kind(request: tuple[Any, Sequence[Array]]) -> tuple[str, list[tuple[int, ...]]]:
        return request[0].token, [arg.shape for arg in request[1]]

    results: dict[Hashable, Array] = {}
    for _, group in groupby(sorted(requests, key=kind), kind):
        (op, *_), rows = zip(*group, strict=True)
        for first in range(0, len(rows), width):
            batch = rows[first : first + width]
            try:
                answers = op.invoke_rows(batch)
            except EvaluationError:
                raise
            except Exception:
                continue
            results |= {
                invocation_key(op, args): row for args, row in zip(batch, answers, strict=True)
            }
    return results
