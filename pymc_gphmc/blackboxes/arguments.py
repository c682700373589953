"""Name a blackbox's arguments, in an order that does not depend on the order of keywords."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Arguments(NamedTuple):
    """The names of the arguments in one use of a blackbox in a model.

    Attributes
    ----------
    names : tuple of str
        The names in the function's own order. Any that go to ``**kwargs`` follow alphabetically.
    keywords : tuple of str
        The last of the `names`, which the call gave by keyword.
    is_ordered : bool
        Whether the user has declared that order, and so can be expected to follow it.
    """

    names: tuple[str, ...]
    keywords: tuple[str, ...]
    is_ordered: bool

    @classmethod
    def of(
        cls, parameters: Sequence[str], n_positional: int, keywords: Collection[str]
    ) -> "Arguments":
        """Return the arguments of a call to a function that has these named `parameters`."""
        unnamed = ["x"] if n_positional == 1 else [f"x{place}" for place in range(n_positional)]
        positional = [name for name in parameters if name not in keywords][:n_positional]
        declared = [name for name in parameters if name in keywords]
        others = sorted(set(keywords) - set(declared))
        return cls(
            names=(*positional, *unnamed[len(positional) :], *declared, *others),
            keywords=(*declared, *others),
            is_ordered=len(others) < 2,
        )

    @property
    def n_positional(self) -> int:
        return len(self.names) - len(self.keywords)


def parameters_of(function: Function, keywords: Collection[str]) -> list[str]:
    """Return the names of the positional parameters, and of those among `keywords`, in order."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Native functions need not have a signature.
        return []
    return [
        each.name
        for each in parameters
        if each.kind <= each.POSITIONAL_OR_KEYWORD
        or (each.kind == each.KEYWORD_ONLY and each.name in keywords)
    ]


def refusal(
    function: Function, n_positional: int, keywords: Collection[str], *, is_partial: bool = False
) -> str | None:
    """Return the reason why `function` cannot take such arguments, or None if it can.

    If `is_partial` is true, further arguments may follow.
    """
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return None
    bind = signature.bind_partial if is_partial else signature.bind
    try:
        bind(*range(n_positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return f"{signature} got {n_positional + len(keywords)} arguments: {error}"
    return None
