"""The Accelerate training loop, and the tasks that the scripts in train/ run with it."""

from ct_phase.errors import require_extra

require_extra("train")
