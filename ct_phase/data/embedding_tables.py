"""Embedding tables: a memory-mapped `datasets` table with one row per scan, and the encoder that produced it.

table.json     the format version, and the encoder's fingerprint and dtype
encoder/       the encoder, which is combined with a head trained on the table to form a complete model
*.arrow        for `datasets.load_from_disk`; on the Hub, data/*.parquet instead
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, load_from_disk
from huggingface_hub import snapshot_download
from transformers import AutoModel

from ct_phase.errors import UsageError
from ct_phase.models.fingerprint import is_same_model
from ct_phase.utils.atomic import write_atomically

FORMAT_VERSION = 1
DESCRIPTION_FILE, ENCODER_DIRECTORY = "table.json", "encoder"


@dataclass(frozen=True)
class EmbeddingTable:
    """A memory-mapped embedding table."""

    directory: Path
    rows: Dataset  # the metadata and embeddings of each `LabeledScan`
    encoder_fingerprint: str
    embedded_in: str | None  # the encoder's dtype, if table.json records it

    @classmethod
    def from_location(cls, location: str | Path) -> "EmbeddingTable":
        """Open the table at `location`, a directory or a Hub dataset id.

        Raises `UsageError` if the table is missing, incomplete or of a newer format.
        """
        directory = Path(location)
        if not directory.exists() and str(location).count("/") == 1 and not directory.parent.is_dir():
            try:
                directory = Path(snapshot_download(str(location), repo_type="dataset"))
            except (OSError, ValueError) as error:
                raise UsageError(f"{location} is neither a directory nor an accessible Hub dataset") from error
        if not (directory / DESCRIPTION_FILE).exists():
            raise UsageError(f"{location} is not a complete embedding table; create one with train/embed.py")
        description = json.loads((directory / DESCRIPTION_FILE).read_text())
        if description["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{location} was written by a newer ct-phase; upgrade to read it")
        parquet_paths = sorted(map(str, directory.glob("data/*.parquet")))
        rows = Dataset.from_parquet(parquet_paths, batch_size=16) if parquet_paths else load_from_disk(str(directory))
        return cls(directory, rows, description["encoder_fingerprint"], description.get("embedded_in"))

    def get_embeddings(self, row_index: int) -> np.ndarray:
        """Return the embeddings (slices, features) of one scan, as a float16 view of the memory-mapped file."""
        slices = self.rows.data.column("embeddings")[row_index].values
        return slices.flatten().to_numpy().reshape(len(slices), -1)

    def count_slices_per_scan(self) -> np.ndarray:
        return np.concatenate([chunk.value_lengths() for chunk in self.rows.data.column("embeddings").chunks])

    def read_metadata(self) -> list[dict[str, Any]]:
        """Return all rows without the `embeddings` column."""
        return self.rows.remove_columns("embeddings").to_list()

    def load_encoder(self, name: str | None = None) -> Any:
        """Load the table's encoder, or that of the model `name`. Raises `UsageError` if the fingerprints differ."""
        encoder = AutoModel.from_pretrained(name or self.directory / ENCODER_DIRECTORY)
        encoder = getattr(encoder, "encoder", encoder)
        if not is_same_model(self.encoder_fingerprint, actual := encoder.fingerprint()):
            raise UsageError(f"the table was embedded by encoder {self.encoder_fingerprint}, but this one is {actual}")
        return encoder


def build_arrow_table(scan_metadata: Sequence[dict[str, Any]], embeddings: Sequence[np.ndarray]) -> pa.Table:
    """Return one row per scan, with its metadata and its embeddings (slices, features) as float16."""
    values = np.concatenate(embeddings).astype(np.float16)
    slices = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    offsets = pa.array(np.cumsum([0, *map(len, embeddings)]), pa.int32())
    return pa.Table.from_pylist(list(scan_metadata)).append_column(
        "embeddings", pa.ListArray.from_arrays(offsets, slices)
    )


def write_table_description(
    directory: Path, encoder_fingerprint: str, embedded_in: str | None, **extra_fields: Any
) -> None:
    """Write table.json to `directory`. Call this last: a table without that file counts as incomplete."""
    description = {"format_version": FORMAT_VERSION, "encoder_fingerprint": encoder_fingerprint}
    description |= {"embedded_in": embedded_in, **extra_fields}
    write_atomically(directory / DESCRIPTION_FILE, json.dumps(description, indent=2) + "\n")
