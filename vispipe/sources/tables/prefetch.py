"""Makes the items of iterators on other threads, before they are wanted."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Prefetcher(Generic[T]):
    """Items, none of them None, of which a thread makes up to `depth` in advance from now on."""

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items = items
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="vispipe-table")
        self._asked = deque(self._thread.submit(next, items, None) for _ in range(depth))

    def __iter__(self) -> Iterator[T]:
        while (item := self._asked.popleft().result()) is not None:
            self._asked.append(self._thread.submit(next, self._items, None))
            yield item

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def chained(iterators: Iterator[Iterator[T]], threads: int, depth: int) -> Generator[T, None, None]:
    """Yield the items of each iterator in turn, while `threads` of them run ahead."""
    started = deque[Prefetcher[T]]()
    try:
        while True:
            started.extend(
                Prefetcher(items, depth) for items in islice(iterators, threads - len(started))
            )
            if not started:
                return
            with closing(started.popleft()) as first:
                yield from first
    finally:
        for prefetcher in started:
            prefetcher.close()


def mapped(
    function: Callable[[T], U], items: Iterator[T], threads: int
) -> Generator[U, None, None]:
    """Yield the function's results in order, and then raise any failure of the iterator."""
    asked = deque[Future[U]]()
    failure = None
    with ThreadPoolExecutor(threads, thread_name_prefix="vispipe-table") as pool:
        while True:
            try:
                asked.append(pool.submit(function, next(items)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if len(asked) >= threads:
                yield asked.popleft().result()
        yield from (future.result() for future in asked)
    if failure:
        raise failure
