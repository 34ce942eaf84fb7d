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


class Stage:
    """Maps in a pool of threads. It gets at most `depth` items ahead of what takes its results."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool, self.depth = pool, 1

    def map(self, job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.pool.submit(job, item))
            while len(pending) > self.depth or (pending and self.is_due(pending[0])):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def is_due(self, _first: Future) -> bool:
        return False


class LateStage(Stage):
    """For after the slow step, where waiting for more items would hold up results that are ready."""

    def is_due(self, first: Future) -> bool:
        return first.done()


def one_ahead(items: Iterator[Item], pool: ThreadPoolExecutor) -> Iterator[Item]:
    """The same items, none of them None. A thread makes the next while the caller works on this one."""
    coming = pool.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = pool.submit(next, items, None)
        yield item


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Work that has not begun by the end is dropped."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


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
