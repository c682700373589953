from tests.simulators import eventually, path, script, simulator  # noqa: F401
