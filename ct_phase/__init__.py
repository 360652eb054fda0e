"""Predicts the contrast phase of a CT scan from its pixels.

Importing this package registers the Auto classes and the "ct-phase" task with transformers, whichever of the two
packages is imported first. It imports neither transformers nor torch: each name in __init__.pyi is imported on first
use.
"""

import lazy_loader

from ct_phase.hub.import_hook import register_when_transformers_is_imported
from ct_phase.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_when_transformers_is_imported()
