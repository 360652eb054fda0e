"""The image processor that is saved with a model."""

import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from transformers import BaseImageProcessor, BatchFeature

from .preprocessing import Preprocessing


class CTPhaseImageProcessor(BaseImageProcessor):
    """An adapter from `Preprocessing` to the transformers image processor interface."""

    model_input_names = ("pixel_values", "attention_mask")
    # Set by the ct_phase package to open paths and nibabel images. None when this file runs as Hub remote code.
    scan_loader: ClassVar[Callable[[Any], list[Any]] | None] = None

    def __init__(self, preprocessing: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.preprocessing = Preprocessing(**preprocessing or {}).to_dict()

    def preprocess(
        self, images: Any, spacing: Sequence[float] | None = None, return_tensors: str | None = None
    ) -> BatchFeature:
        """Return padded `pixel_values` (scans, slices, channels, height, width) and their `attention_mask`.

        `images` is a scan or a list of scans. A scan is a path, a nibabel image, a `ct_phase.Scan`, or an HU array
        (slices, rows, columns) ordered from feet to head. An array requires `spacing`, in mm and in the same axis
        order. A path produces one batch row for each of its volumes.
        """
        image_list = images if isinstance(images, list | tuple) else [images]
        scans = [scan for image in image_list for scan in self._load_scans(image)]
        inputs = [self._preprocess_scan(scan, spacing) for scan in scans]
        max_slice_count = max(map(len, inputs))
        pixel_values = np.stack([np.pad(x, [(0, max_slice_count - len(x)), (0, 0), (0, 0), (0, 0)]) for x in inputs])
        attention_mask = np.array([np.arange(max_slice_count) < len(x) for x in inputs], np.int64)
        return BatchFeature({"pixel_values": pixel_values, "attention_mask": attention_mask}, return_tensors)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **kwargs: Any) -> Any:
        """Upload the processor to the Hub repository `repo_id`, which is private by default."""
        return super().push_to_hub(repo_id, private=private, **kwargs)

    def _load_scans(self, image: Any) -> list[Any]:
        if not (isinstance(image, str | os.PathLike) or hasattr(image, "affine")):
            return [image]
        if CTPhaseImageProcessor.scan_loader is None:
            raise ValueError("paths and nibabel images need the package ct_phase; without it, pass an HU array")
        return CTPhaseImageProcessor.scan_loader(image)

    def _preprocess_scan(self, scan: Any, spacing: Sequence[float] | None) -> np.ndarray:
        preprocessing = Preprocessing(**self.preprocessing)
        if hasattr(scan, "iter_slices"):
            return preprocessing.read(scan)
        hu = np.asarray(scan)
        if hu.ndim != 3 or spacing is None or len(spacing) != 3:
            raise ValueError(f"an array needs 3 axes and a `spacing` for each; got {hu.shape} and {spacing}")
        slice_indices = preprocessing.choose_slices(spacing[0] * np.arange(len(hu)))
        return preprocessing.pixel_values(((i, hu[i]) for i in slice_indices), slice_indices, (spacing[1], spacing[2]))[
            1
        ]


CTPhaseImageProcessor.register_for_auto_class()
