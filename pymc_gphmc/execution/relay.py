"""Let PyMC's chain processes use workers that only their parent can reach."""

import secrets
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.util import Finalize, register_after_fork

from pymc_gphmc.common.errors import EvaluationError, WorkerError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished

RunBatch = Callable[[Array, str, bool], Finished]


class Relay:
    """A server that makes calls in its own process on behalf of its copies in other processes.

    The copies must be on the same machine. They connect through a Unix socket or a named pipe,
    which closes when the original is garbage-collected.
    """

    def __init__(self, run: RunBatch) -> None:
        self._key = secrets.token_bytes(32)
        self._address = ""
        try:
            listener = Listener(backlog=128, authkey=self._key)
        except OSError:  # TMPDIR can be too long for a socket, and cores=1 needs none.
            return
        self._address = str(listener.address)
        stopped = threading.Event()
        threading.Thread(target=_serve, args=(listener, run, stopped), daemon=True).start()
        # A chain that kept the socket open would wait on it forever once the parent is killed.
        register_after_fork(listener, Listener.close)
        Finalize(self, _stop, args=(self._address, stopped))

    def run(self, points: Array, phase: str, jacobian: bool) -> Finished:
        """Yield each call as it finishes, with the index of its point."""
        try:
            with Client(self._address, authkey=self._key) as connection:
                connection.send((points, phase, jacobian))
                for _ in points:
                    if isinstance(answer := connection.recv(), BaseException):
                        raise answer
                    yield answer
        except (OSError, EOFError) as error:
            raise WorkerError(
                f"The process that holds the executor cannot be reached ({error!r}). If it is "
                "still running, pass cores=1 to pm.sample."
            ) from error


def _serve(listener: Listener, run: RunBatch, stopped: threading.Event) -> None:
    """Accept connections until `stopped` is set, and answer each in a thread of its own."""
    with listener:
        while not stopped.is_set():
            with suppress(ConnectionError, EOFError, AuthenticationError):
                connection = listener.accept()
                threading.Thread(target=_answer, args=(connection, run), daemon=True).start()


def _answer(connection: Connection, run: RunBatch) -> None:
    """Make one batch of calls and send back the runs. If the chain has gone, cancel the rest."""
    with connection, suppress(OSError, EOFError), closing(run(*connection.recv())) as finished:
        try:
            for answer in finished:
                connection.send(answer)
        except (EvaluationError, KeyboardInterrupt) as error:
            connection.send(error)


def _stop(address: str, stopped: threading.Event) -> None:
    stopped.set()
    with suppress(OSError):
        Client(address).close()  # Only a connection can wake `accept`.
