"""What a user can do about a finding, which depends on who makes the calls."""

from typing import Any, NamedTuple


class Remedies(NamedTuple):
    """Phrases that end a sentence of advice, for one way of making calls.

    They say how to make more calls (`spend`), widen the `search`, `draw_exactly` and `audit`.
    """

    spend: str
    search: str
    draw_exactly: str
    audit: str

    @classmethod
    def of(cls, source: Any) -> "Remedies":
        """Return the phrases that suit `source`, which is an exploration, an audit or None.

        One that may not call the simulator comes from a campaign.
        """
        return _BY_BATCHES if source and not source.may_call else _BY_CALLS


_BY_CALLS = Remedies(
    spend="allow more calls, with a larger max_calls or with surrogate.refine()",
    search="explore with a larger max_calls, or with more starts=",
    draw_exactly="take exact draws with pm.sample(step=GPHMC(surrogate=surrogate))",
    audit="use surrogate.sample(audit=100)",
)
_BY_BATCHES = Remedies(
    spend="ask() a Campaign for another round, and tell() its results",
    search="ask() a Campaign for another round, or tell() it runs where you expect another mode",
    draw_exactly="take exact draws with a Campaign's ask(n, exact=True) and sample()",
    audit="ask() a Campaign for more rounds, until it is done",
)
