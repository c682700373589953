import re

import pytest
from hypothesis import strategies as st


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """One folder for all the examples of a property."""
    return tmp_path_factory.mktemp("pest")


@pytest.fixture(scope="session")
def damaged():
    """A strategy for a text with a few stretches replaced by pieces that mean something to PEST."""
    pieces = [*"~!&*[]():,#=\"'\\\n\t 0-.l\0é", "", "++", "1e999", "nan", "9" * 12, "tied", "log"]

    @st.composite
    def strategy(draw, text):
        for _ in range(draw(st.integers(1, 3))):
            start = draw(st.integers(0, len(text)))
            stop = start + draw(st.integers(0, 8))
            text = text[:start] + draw(st.sampled_from(pieces)) + text[stop:]
        return text

    return strategy


@pytest.fixture(scope="session")
def is_located():
    """Whether an error gives a file, a line and a cause."""
    return lambda error: type(error) is ValueError and re.match(r"In .+, line \d+: .", str(error))
