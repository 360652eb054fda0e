"""Classifies an index, or a mix of paths and in-memory inputs."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ct_phase.inference.engine import Engine, VolumeResult, WorkItem
from ct_phase.inference.indexing import open_index
from ct_phase.inference.tasks import ScanHook
from ct_phase.records.record import Record
from ct_phase.sources.index import Index


def classify_index(engine: Engine, index: Index) -> Iterator[Record]:
    """Yield the record of every volume in `index`, in its order."""
    return (result.record for results in engine.classify_items(index, total=len(index)) for result in results)


def classify_inputs(
    engine: Engine, inputs: Iterable[object], spacing: Sequence[float] | None = None, scan_hook: ScanHook | None = None
) -> Iterator[Iterator[VolumeResult]]:
    """Yield the results of each path or input in memory. The workers prefetch from the following inputs.

    `spacing` is the voxel size in mm of arrays that have none. `scan_hook` is as for `Engine.classify_items`.
    """
    input_indices: deque[int] = deque()  # of each pending work item

    def iter_work_items() -> Iterator[WorkItem]:
        for input_index, input_ in enumerate(inputs):
            for item in _open_input(engine, input_, spacing):
                input_indices.append(input_index)
                yield item

    all_results = engine.classify_items(iter_work_items(), scan_hook=scan_hook)
    for _, input_results in groupby(all_results, key=lambda _: input_indices.popleft()):
        yield (result for results in input_results for result in results)


def _open_input(engine: Engine, input_: object, spacing: Sequence[float] | None) -> Iterator[WorkItem]:
    if isinstance(input_, str | os.PathLike):
        yield []  # so that an empty directory gets a result too
        with open_index(engine.pool, input_, engine.shows_progress) as index:
            yield from index
    else:
        from ct_phase.sources.in_memory import open_in_memory  # lazy: only these inputs need the readers here

        yield open_in_memory(input_, spacing)
