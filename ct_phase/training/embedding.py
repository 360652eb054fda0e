"""Embedding of scans with a frozen encoder, in shards, so that an interrupted run loses at most one per rank."""

import copy
import json
import shutil
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from accelerate import Accelerator
from datasets import Dataset, concatenate_datasets

from ct_phase.data.embedding_tables import (
    DESCRIPTION_FILE,
    ENCODER_DIRECTORY,
    build_arrow_table,
    write_table_description,
)
from ct_phase.data.manifests import LabeledScan
from ct_phase.errors import UsageError
from ct_phase.filesystem.walking import hash_file_versions
from ct_phase.training.scan_loading import read_scans
from ct_phase.utils.atomic import write_atomically
from ct_phase.utils.hashing import compute_digest

SCANS_PER_SHARD = 8
_DTYPES = {"no": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PIXELS_PER_PASS = {"cpu": 2**21, "cuda": 2**24}


@torch.no_grad()
def embed_slices(encoder: Any, pixel_values: torch.Tensor) -> np.ndarray:
    """Return float16 embeddings (slices, features) of `pixel_values` (slices, channels, height, width)."""
    chunk_size = max(_PIXELS_PER_PASS.get(encoder.device.type, 2**23) // pixel_values.shape[-1] ** 2, 1)
    chunks = (chunk.to(encoder.device, non_blocking=True).to(encoder.dtype) for chunk in pixel_values.split(chunk_size))
    return torch.cat([encoder(chunk).pooler_output for chunk in chunks]).half().cpu().numpy()


def write_embedding_table(
    scans: Sequence[LabeledScan], encoder: Any, output_directory: Path, accelerator: Accelerator, workers: int = 0
) -> list[str]:
    """Write the embedding table of `scans` to `output_directory`, and return an error message per unreadable scan.

    An interrupted run resumes. Raises `UsageError` if no scan is readable, or if the directory contains a table of
    different scans or of a different encoder.
    """
    fingerprint = encoder.fingerprint()
    identity = compute_digest(fingerprint, [(scan.id, scan.patient, scan.phase) for scan in scans])
    versions_digest = hash_file_versions(scan.path for scan in scans)
    if (output_directory / DESCRIPTION_FILE).exists():
        description = json.loads((output_directory / DESCRIPTION_FILE).read_text())
        if description.get("made_from") != identity:
            raise UsageError(
                f"{output_directory} contains a table of other scans or another encoder; choose another --output"
            )
        if description.get("state", versions_digest) != versions_digest:
            raise UsageError(f"the scans have changed since {output_directory} was written; choose another --output")
        return description["left_out"]

    shard_directory = output_directory / "unfinished-shards"
    shard_directory.mkdir(parents=True, exist_ok=True)
    if accelerator.is_main_process:
        encoder.save_pretrained(output_directory / ENCODER_DIRECTORY)
    shard_prefix = f"{identity}-{versions_digest}-{accelerator.mixed_precision}"
    scans_by_shard = {
        shard_directory / f"{shard_prefix}-{start:08d}.arrow": scans[start : start + SCANS_PER_SHARD]
        for start in range(0, len(scans), SCANS_PER_SHARD)
    }
    rank_shard_paths = list(scans_by_shard)[accelerator.process_index :: accelerator.num_processes]
    _write_shards(
        {path: scans_by_shard[path] for path in rank_shard_paths if not path.with_suffix(".json").exists()},
        encoder,
        accelerator,
        workers,
    )
    accelerator.wait_for_everyone()

    scan_errors = [
        scan_error for path in scans_by_shard for scan_error in json.loads(path.with_suffix(".json").read_text())
    ]
    if len(scan_errors) == len(scans):
        raise UsageError(f"no scan could be read; the first error: {scan_errors[0]}")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        concatenate_datasets([Dataset.from_file(str(path)) for path in scans_by_shard if path.exists()]).save_to_disk(
            str(output_directory)
        )
        write_table_description(
            output_directory,
            fingerprint,
            _DTYPES[accelerator.mixed_precision],
            made_from=identity,
            state=versions_digest,
            left_out=scan_errors,
        )
        shutil.rmtree(shard_directory)
    accelerator.wait_for_everyone()
    return scan_errors


def _write_shards(
    shards: dict[Path, Sequence[LabeledScan]], encoder: Any, accelerator: Accelerator, workers: int
) -> None:
    pending_scans = [scan for scans in shards.values() for scan in scans]
    results = read_scans(pending_scans, encoder.config.get_preprocessing(), accelerator, workers)
    # Inference only, so the weights can be cast directly, which is faster than autocast.
    dtype = getattr(torch, _DTYPES[accelerator.mixed_precision])
    encoder = copy.deepcopy(encoder).to(accelerator.device, dtype).eval()
    for path, scans in shards.items():
        scan_metadata, embeddings, scan_errors = [], [], []
        for result in islice(results, len(scans)):
            if isinstance(result, str):
                scan_errors.append(result)
            else:
                scan_metadata.append(result[0])
                embeddings.append(embed_slices(encoder, result[1]))
        if scan_metadata:
            rows = build_arrow_table(scan_metadata, embeddings)
            with pa.ipc.new_stream(str(path), rows.schema) as stream:
                stream.write_table(rows)
        write_atomically(path.with_suffix(".json"), json.dumps(scan_errors))  # marks the shard as complete
