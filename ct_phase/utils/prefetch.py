"""Submits jobs before their results are needed, to keep workers busy with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future


def submit_with_prefetch[Job, Value](
    submit: Callable[[Job], Future[Value]], jobs: Iterable[Job], get_max_pending: Callable[[], int]
) -> Iterator[tuple[Job, Future[Value]]]:
    """Submit `jobs` and yield `(job, future)` pairs in input order.

    At most `get_max_pending()` later jobs are submitted in advance. The limit is read again for each job, because a
    Dask cluster can gain workers during a run.
    """
    pending: deque[tuple[Job, Future[Value]]] = deque()
    for job in jobs:
        pending.append((job, submit(job)))
        while len(pending) > get_max_pending():
            yield pending.popleft()
    while pending:
        yield pending.popleft()
