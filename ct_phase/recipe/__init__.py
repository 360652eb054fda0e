"""Training recipe of the bundled model: segment organs, simulate every phase on real scans, and train on the result.

`corpus` lists the scans, and `slice_dataset` holds their slices with the synthetic ones from `bodies` and `non_torso`.
`phase_transforms` samples the phase of a training scan, `painting` applies it, and `augmentations` simulates other
patients and scanners. `learner` and `head` hold the trained networks, `build` runs the training stages, and
`validation` computes the metrics.
"""

from ct_phase.errors import require_extra

require_extra("train")
