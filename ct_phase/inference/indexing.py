"""Indexes and opens items in a pool's workers, without a model. A lost worker fails only one file or one item."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from ct_phase.filesystem.walking import Paths, UnreadablePath, convert_paths_to_strings
from ct_phase.inference import tasks
from ct_phase.scans.scan import Origin
from ct_phase.sources.entries import BatchEntries, FileBatch, Item
from ct_phase.sources.file_source import create_problem_entry
from ct_phase.sources.index import Index
from ct_phase.sources.study_dates import DateRange
from ct_phase.utils.prefetch import submit_with_prefetch
from ct_phase.utils.progress import create_progress_bar
from ct_phase.workers.pool import Pool, Task, WorkerLostError


@contextmanager
def open_index(
    pool: Pool, paths: Paths, shows_progress: bool = False, study_dates: DateRange | None = None
) -> Iterator[Index]:
    """Yield a temporary index of the items under `paths`."""
    with Index() as index:
        update_index(pool, index, paths, shows_progress, study_dates)
        yield index


def update_index(
    pool: Pool, index: Index, paths: Paths, shows_progress: bool = False, study_dates: DateRange | None = None
) -> None:
    """Update `index` to the items that are now under `paths`. `study_dates` restricts DICOMweb listings."""

    def read_batches(batches: Iterable[FileBatch]) -> Iterator[tuple[FileBatch, BatchEntries]]:
        with create_progress_bar("Reading headers", "files", is_enabled=shows_progress) as progress_bar:
            for batch, future in submit_with_prefetch(
                partial(_submit_batch, pool), batches, get_max_pending=lambda: 2 * pool.worker_count
            ):
                yield batch, _get_entries(pool, batch, future)
                progress_bar.update(len(batch.files))

    index.update_items(convert_paths_to_strings(paths), read_batches, study_dates)


def read_origins(pool: Pool, items: Iterable[Item]) -> Iterator[tuple[Item, list[Origin]]]:
    """Yield each of `items` with the origins of its volumes; with an empty list if its worker was lost."""
    for item, outcome in map_items(pool, lambda item: tasks.read_item_origins, items):
        yield item, [] if isinstance(outcome, WorkerLostError) else outcome


def map_items[Value](
    pool: Pool, get_function: Callable[[Item], Callable[[Item], Value]], items: Iterable[Item]
) -> Iterator[tuple[Item, Value | WorkerLostError]]:
    """Yield each of `items`, in order, with the result of `get_function(item)(item)` or a `WorkerLostError`.

    `get_function` runs in this process, and the function that it returns runs in a worker.
    """

    def submit_item(item: Item) -> Future[Value]:
        return pool.submit(Task(partial(get_function(item), item), initializer=tasks.import_readers))

    for item, future in submit_with_prefetch(submit_item, items, get_max_pending=lambda: 2 * pool.worker_count):
        error = future.exception()
        yield item, error if isinstance(error, WorkerLostError) else future.result()


def _submit_batch(pool: Pool, batch: FileBatch) -> Future[BatchEntries]:
    return pool.submit(Task(partial(tasks.read_batch_headers, batch), initializer=tasks.import_readers))


def _get_entries(pool: Pool, batch: FileBatch, future: Future[BatchEntries]) -> BatchEntries:
    try:
        return future.result()
    except WorkerLostError as error:
        if len(batch.files) == 1:
            return BatchEntries([create_problem_entry(UnreadablePath(batch.files[0], error.cause))])
    # Retry each file separately, to isolate the one that caused the failure.
    single_file_batches = [batch._replace(files=[file]) for file in batch.files]
    results = [
        _get_entries(pool, single_batch, _submit_batch(pool, single_batch)) for single_batch in single_file_batches
    ]
    return BatchEntries(
        [entry for result in results for entry in result.entries], sum(result.ignored_count for result in results)
    )
