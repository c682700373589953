import pytest

from tests.support import Counter


@pytest.fixture
def counter(tmp_path):
    return Counter(tmp_path / "counter")
