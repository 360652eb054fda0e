"""Speed baseline: the fastest comparable tool (CP-CLS), with random weights: `python benchmarks/peer.py PATH`.

It loads the complete volume with SimpleITK, and runs seven three-slice stacks at 512 px through a 2D DenseNet121.
"""

import sys
from pathlib import Path

import numpy as np
import SimpleITK
import torch
from torchvision.models import DenseNet


class Peer:
    """A classifier with the computational cost of CP-CLS. Its predictions are meaningless."""

    def __init__(self) -> None:
        self.network = DenseNet(growth_rate=8, block_config=(6, 12, 24, 16), num_classes=4).eval()

    @torch.inference_mode()
    def __call__(self, path: Path) -> int:
        """Return the class index for the DICOM directory or volume file at `path`."""
        files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else str(path)
        volume = SimpleITK.GetArrayViewFromImage(_image := SimpleITK.ReadImage(files))
        center_indices = np.linspace(1, len(volume) - 2, 7).astype(int)
        stacks = torch.from_numpy(
            np.stack([volume[center - 1 : center + 2] for center in center_indices]).astype(np.float32)
        )
        return int(self.network(torch.nn.functional.interpolate(stacks.clamp(-150, 250) / 400, 512)).mean(0).argmax())


if __name__ == "__main__":
    print(Peer()(Path(sys.argv[1])))
