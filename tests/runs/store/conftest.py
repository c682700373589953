from tests.simulators import eventually, first_format, path, simulator  # noqa: F401
