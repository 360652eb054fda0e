"""Loading of labeled scans. Embedding and the baselines exclude the same unreadable scans, so their folds match."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from tqdm import tqdm

from ct_phase.data.manifests import LabeledScan
from ct_phase.errors import UsageError, convert_error_to_finding
from ct_phase.models.preprocessing import Preprocessing

ScanMetadata = dict[str, Any]


class _ScanPixelDataset(torch.utils.data.Dataset):
    def __init__(self, scans: Sequence[LabeledScan], preprocessing: Preprocessing) -> None:
        self.scans, self.preprocessing = scans, preprocessing

    def __len__(self) -> int:
        return len(self.scans)

    def __getitem__(self, index: int) -> tuple[ScanMetadata, torch.Tensor] | str:
        labeled_scan = self.scans[index]
        try:
            scan = labeled_scan.open_scan()
            pixel_values = self.preprocessing.read(scan, np.float16)
        except UsageError as error:
            return str(error)
        except Exception as error:
            return f"{labeled_scan.path}: {convert_error_to_finding(error).text}"
        if len(pixel_values) < len(self.preprocessing.choose_slices(scan.positions_mm)) / 2:
            return f"{labeled_scan.path}: most of its slices cannot be decoded"
        return labeled_scan.build_metadata(scan), torch.from_numpy(pixel_values)


def read_pixels(scans: Sequence[LabeledScan], preprocessing: Preprocessing, row_index: int) -> np.ndarray:
    """Return the float16 model input (slices, channels, size, size) of `scans[row_index]`."""
    return preprocessing.read(scans[row_index].open_scan(), np.float16)


def read_scans(
    scans: Sequence[LabeledScan], preprocessing: Preprocessing, accelerator: Accelerator, workers: int
) -> Iterator[tuple[ScanMetadata, torch.Tensor] | str]:
    """Return an iterator over the `(metadata, pixel_values)` of each scan, or an error message if it is unreadable."""
    loader = torch.utils.data.DataLoader(
        _ScanPixelDataset(scans, preprocessing),
        batch_size=None,
        num_workers=workers,
        pin_memory=accelerator.device.type == "cuda",
        prefetch_factor=1 if workers else None,
    )
    return iter(tqdm(loader, "Reading", unit=" scans", disable=None if accelerator.is_local_main_process else True))


def read_scan_metadata(
    scans: Sequence[LabeledScan], preprocessing: Preprocessing, accelerator: Accelerator, workers: int
) -> list[ScanMetadata | str]:
    """Return the metadata or an error message for each scan, on every rank.

    The pixels are decoded too, so that an unreadable scan is detected now instead of hours into training.
    """
    with accelerator.split_between_processes(list(scans)) as rank_scans:
        results = read_scans(rank_scans, preprocessing, accelerator, workers)
        return gather_object([result if isinstance(result, str) else result[0] for result in results])
