"""Benchmark of peak memory as the input grows tenfold: `python benchmarks/memory.py SCRATCH_DIRECTORY`.

SCRATCH_DIRECTORY needs 18 GB of free space.
"""

import sys
import tempfile
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset
from measuring import measure_peak_megabytes

from ct_phase import CTMAEConfig, CTMAEEncoder
from ct_phase.data.embedding_tables import ENCODER_DIRECTORY, build_arrow_table, write_table_description
from ct_phase.phases import PHASES
from ct_phase.synthetic.demo_study import create_dicom_datasets, write_series
from ct_phase.synthetic.phantom import Phantom

VINDR_SCAN_COUNT, VINDR_MEAN_SLICES = 1188, 330
PREDICT_COMMAND = (sys.executable, "-m", "ct_phase", "predict")
TRAIN_COMMAND = (
    sys.executable,
    Path(__file__).parents[1] / "train/train_phase.py",
    "--folds=2",
    "--epochs=1",
    "--dropout=0",
)


def measure_predict_memory(directory: Path, series_count: int, slice_count: int) -> float:
    """Return the peak MB of `predict` on copies of one small file; without a series UID, each directory is a series."""
    (dataset,) = create_dicom_datasets(Phantom().render_volume("venous", np.zeros(1), 32), np.array([12345.6789]))
    dataset.SeriesInstanceUID = ""
    write_series([dataset], directory / "template")
    template = next((directory / "template").iterdir()).read_bytes()
    for series_index in range(series_count):
        (series_directory := directory / f"in/{series_index}").mkdir(parents=True, exist_ok=True)
        for slice_index in range(slice_count):
            (series_directory / str(slice_index)).write_bytes(
                template.replace(b"12345.6789", b"%010.2f" % (slice_index * 300 / slice_count))
            )
    return measure_peak_megabytes([*PREDICT_COMMAND, directory / "in", "--output", directory / "out.csv"])


def measure_training_memory(directory: Path, scan_count: int) -> float:
    """Return the peak heap MB of train_phase.py on an embedding table of `scan_count` scans."""
    encoder = CTMAEEncoder(CTMAEConfig(preprocessing={"size": 32}, num_hidden_layers=1))
    encoder.save_pretrained(directory / ENCODER_DIRECTORY)
    embeddings = np.random.default_rng(0).standard_normal((VINDR_MEAN_SLICES, 1024))
    rows = (
        build_arrow_table([{"id": str(index), "patient": str(index // 4), "phase": PHASES[index % 4]}], [embeddings])
        for index in range(scan_count)
    )
    with tempfile.TemporaryDirectory(dir=directory) as scratch_directory:
        with pa.ipc.new_stream(file := f"{scratch_directory}/rows.arrow", (first_row := next(rows)).schema) as stream:
            for row in chain([first_row], rows):
                stream.write_table(row)
        Dataset.from_file(file).save_to_disk(str(directory))
    write_table_description(directory, encoder.fingerprint(), embedded_in=None)
    return measure_peak_megabytes([*TRAIN_COMMAND, "--data", directory, "--output", directory / "head"], heap_only=True)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    jobs = {
        "predict, 1,000 and 10,000 series": lambda directory, scale: measure_predict_memory(directory, 1000 * scale, 5),
        "predict, a series of 1,000 and of 10,000 slices": lambda directory, scale: measure_predict_memory(
            directory, 1, 1000 * scale
        ),
        "train_phase, 392,000 and 3.92 million slices (heap)": lambda directory, scale: measure_training_memory(
            directory, VINDR_SCAN_COUNT * scale
        ),
    }
    for index, (name, job) in enumerate(jobs.items()):
        small_mb, large_mb = (job(root / f"{index}-{scale}", scale) for scale in (1, 10))
        print(f"| {name} | {small_mb:.0f} MB | {large_mb:.0f} MB |", flush=True)
