"""A simulator that is only declared, as its calls are made outside Python."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pytensor.graph import Variable

from pymc_gphmc.simulator.errors import EvaluationError


class Absent:
    """Stands for the function, with its arguments' `names`, and refuses to be called."""

    __name__ = "simulator"

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.__signature__ = inspect.signature(lambda *args: None)

    def __call__(self, *args: Any) -> NoReturn:
        raise EvaluationError(
            "This blackbox has no function, so Python cannot call it. Get its runs with Campaign, "
            "and make predictions inside `with surrogate.emulated():`."
        )


class Declaration:
    """What `blackbox` returns without a function: a decorator, or else the simulator itself."""

    def __init__(self, wrap: Callable[[Callable[..., Any]], Any]) -> None:
        self._wrap, self._op = wrap, None

    def __call__(self, *args: Any, **named: Any) -> Any:
        if len(args) == 1 and not named and callable(args[0]) and not isinstance(args[0], Variable):
            return self._wrap(args[0])
        if not any(isinstance(arg, Variable) for arg in (*args, *named.values())):
            raise TypeError(
                f"blackbox needs a function, or variables of a model, not {args!r:.80}."
            )
        unnamed = ["x"] if len(args) == 1 else [f"x{place}" for place in range(len(args))]
        names = [
            getattr(arg, "name", None) or name for arg, name in zip(args, unnamed, strict=True)
        ]
        self._op = self._op or self._wrap(Absent([*names, *named]))
        return self._op(*args, *named.values())
