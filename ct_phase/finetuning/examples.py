"""The inputs of fine-tuning: corrected scans, and rehearsal scans and phantoms that prevent forgetting."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from ct_phase.errors import UsageError
from ct_phase.inference.locating import ScanLocator
from ct_phase.inference.preparation import PreparedScan, prepare_scan
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.phases import PHASES
from ct_phase.records.record import OK, Record
from ct_phase.results.corrections import MatchedCorrections
from ct_phase.scans.scan import Rejection
from ct_phase.synthetic.phantom import BOTTOM_MM, FIELD_OF_VIEW_MM, TOP_MM, Phantom
from ct_phase.utils.prefetch import submit_with_prefetch
from ct_phase.workers.local import LocalPool

REHEARSAL_SCANS_PER_PHASE, PHANTOM_COUNT = 20, 12
_PHANTOM_SIZE, _PHANTOM_SLICE_COUNT, _FIRST_PHANTOM_SEED = 160, 10, 2000

logger = logging.getLogger(__name__)


def iter_prepared_scans(
    records: Sequence[Record], preprocessing: Preprocessing
) -> Iterator[tuple[Record, PreparedScan]]:
    """Yield `(record, prepared_scan)` for each of `records`. A scan that cannot be read is logged and excluded."""
    with closing(LocalPool()) as pool, ThreadPoolExecutor(pool.worker_count) as threads:
        read_scan = partial(
            ScanLocator(pool).apply_to_scan, partial(prepare_scan, preprocessing=preprocessing, stays_open=False)
        )
        for record, future in submit_with_prefetch(
            partial(threads.submit, read_scan), records, get_max_pending=lambda: 2 * pool.worker_count
        ):
            try:
                scan = future.result()
            except UsageError as error:
                logger.warning("Excluded: %s", error)
                continue
            if isinstance(scan, Rejection):
                logger.warning("Excluded: %s: %s", record["source"], scan.reason)
            else:
                yield record, scan


def select_rehearsal_records(records: Sequence[Record], corrections: MatchedCorrections) -> list[Record]:
    """Select up to `REHEARSAL_SCANS_PER_PHASE` records of each phase that `corrections` do not involve.

    A phase is involved if it is the corrected phase or the predicted label of a corrected record. Selected records have
    the status `ok`, do not disagree with their header, and belong to studies without corrections.
    """
    corrected_records = [record for record in records if record["id"] in corrections.by_id]
    involved_phases = {*corrections.by_id.values(), *(record["label"] for record in corrected_records)}
    reviewed_studies = {record["study"] for record in corrected_records if record["study_uid"]}
    candidates = [
        record
        for record in sorted(records, key=lambda record: record["id"])  # ids are digests, so this order is pseudorandom
        if record["status"] == OK and not record.disagrees_with_header and record["study"] not in reviewed_studies
    ]
    candidates_by_phase = (
        [record for record in candidates if record["label"] == phase]
        for phase in PHASES
        if phase not in involved_phases
    )
    return [record for phase_records in candidates_by_phase for record in phase_records[:REHEARSAL_SCANS_PER_PHASE]]


def generate_phantom_inputs(preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Yield the pixel values of `PHANTOM_COUNT` phantoms in every phase, at times from early to late in the phase.

    Each array is float32 of shape (slices, channels, height, width).
    """
    spacing_mm = (FIELD_OF_VIEW_MM / _PHANTOM_SIZE,) * 2
    positions_mm = np.linspace(BOTTOM_MM, TOP_MM, _PHANTOM_SLICE_COUNT)
    for index, progress in enumerate(np.linspace(0.1, 0.9, PHANTOM_COUNT)):
        for phase in PHASES:
            hu = Phantom(_FIRST_PHANTOM_SEED + index).render_volume(
                phase, positions_mm, _PHANTOM_SIZE, phase_progress=progress
            )
            yield np.array(
                [preprocessing.window(preprocessing.resample(image, spacing_mm)) for image in hu], np.float32
            )
