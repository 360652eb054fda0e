"""Defers registration until transformers is imported, because that import would add seconds to every CLI command."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# Registration imports these modules, so it must wait while any of them is only partially imported.
_WATCHED_MODULES = {
    "transformers",
    "ct_phase.explain.explanations",
    "ct_phase.hub.pipeline",
    "ct_phase.hub.publish",
    "ct_phase.hub.registration",
    "ct_phase.runtimes.torch_runtime",
    "ct_phase.models.configuration_encoders",
    "ct_phase.models.configuration_phase",
    "ct_phase.models.image_processing",
    "ct_phase.models.modeling_3d",
    "ct_phase.models.modeling_base",
    "ct_phase.models.modeling_bert",
    "ct_phase.models.modeling_encoders",
    "ct_phase.models.modeling_mae",
    "ct_phase.models.modeling_organs",
    "ct_phase.models.modeling_phase",
}
_imported_modules: set[str] = set()


class _PostImportHookFinder:
    """A meta path finder that delegates to the other finders, and adds a post-import hook to the watched modules.

    wrapt provides such hooks, but importing it would take a tenth of the command's run time.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return the spec of a watched module with its loader wrapped, or None for any other module."""
        if name not in _WATCHED_MODULES:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is None or spec.loader is None:
            return None
        exec_module = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            exec_module(module)
            _register_if_ready(module.__name__)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_when_transformers_is_imported() -> None:
    """Install the import hook, and register immediately if transformers is already imported."""
    sys.meta_path.insert(0, _PostImportHookFinder())
    if "transformers" in sys.modules:
        _register_if_ready("transformers")


def _register_if_ready(name: str) -> None:
    """Record that module `name` is imported, and register once transformers and all started imports are complete."""
    _imported_modules.add(name)
    started_modules = _WATCHED_MODULES & sys.modules.keys()
    if "transformers" in _imported_modules and started_modules <= _imported_modules:
        import ct_phase.hub.registration  # noqa: F401
