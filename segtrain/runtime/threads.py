"""Work that threads do while the caller goes on with its own. Results always come in order."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Helpers:
    """A pool of threads for the stages of a pipeline. No stage gets more than `depth` items ahead of the next."""

    def __init__(self, threads: int) -> None:
        self.depth, self._pool = 1, ThreadPoolExecutor(threads)

    def ahead(self, job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`map`, for a stage before the slow one: it keeps results ready."""
        return self._mapped(job, items, at_once=False)

    def behind(self, job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`map`, for a stage after the slow one: it hands results on as soon as it sees them."""
        return self._mapped(job, items, at_once=True)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _mapped(self, job: Callable[[Item], Result], items: Iterable[Item], at_once: bool) -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._pool.submit(job, item))
            while len(pending) > self.depth or (at_once and pending and pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _Silence:
    """Threads that each put the warning filters back would do so out of turn, so the last one out does it for all."""

    def __init__(self) -> None:
        self.lock, self.inside, self.stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if not self.inside:
                self.stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")
            self.inside += 1
        try:
            yield
        finally:
            with self.lock:
                self.inside -= 1
                if not self.inside:
                    self.stack.close()


ignoring_warnings = _Silence()
