"""Exceptions with user-facing messages, and the conversion of other exceptions to findings."""

import os
import struct
import traceback
import zipfile
import zlib
from importlib.util import find_spec

from ct_phase.findings import ErrorCode, Finding

DEBUG_VARIABLE = "CT_PHASE_DEBUG"  # set by --debug, so that worker processes inherit it

# Third-party and standard library parsers, which raise exceptions of almost any type for a damaged file.
_PARSER_PACKAGES = {
    *("pydicom", "nibabel", "SimpleITK", "imagecodecs", "PIL"),
    *("zipfile", "tarfile", "gzip", "zlib", "bz2", "lzma", "compression", "isal", "indexed_gzip"),
}
_EXTRA_MODULES = {
    "torch": ("torch", "transformers", "timm"),
    "pacs": ("pynetdicom", "highdicom", "pydantic", "prometheus_client", "python_multipart", "requests", "tenacity"),
    "explain": ("captum", "matplotlib"),
    "evaluate": ("evaluate", "matplotlib", "sklearn", "statsmodels"),
    "train": ("accelerate", "datasets", "onnxscript", "tensorboard", "sklearn"),
    "app": ("gradio", "captum", "matplotlib"),
    "cluster": ("distributed",),
}


class UsageError(ValueError):
    """An invalid argument, option or configuration. The message says what to change."""


class MissingExtraError(UsageError, ImportError):
    """A feature requires an optional dependency that is not installed."""


class UnreadableError(Exception):
    """A file cannot be read as a scan; the message names the cause and quotes nothing from the file."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.DAMAGED) -> None:
        super().__init__(message)
        self.code = code


def convert_error_to_finding(error: Exception) -> Finding:
    """Return the finding for an `error` raised while reading a file.

    The message of a third-party exception is omitted, because it may quote a header value.
    """
    if isinstance(error, UnreadableError):
        return Finding(error.code, str(error))
    if isinstance(error, OSError) and error.strerror:
        return Finding(ErrorCode.UNREACHABLE, error.strerror.lower())
    if isinstance(error, MemoryError):
        return Finding(ErrorCode.OVER_LIMIT, "it needs more memory than there is")
    if isinstance(error, EOFError | struct.error):
        return Finding(ErrorCode.DAMAGED, "it is truncated")
    if isinstance(error, zipfile.BadZipFile | zlib.error):
        return Finding(ErrorCode.DAMAGED, "its compressed data is damaged or truncated")
    if is_internal_error(error):
        return Finding(ErrorCode.INTERNAL_ERROR, describe_internal_error(error))
    print_debug_traceback(error)
    return Finding(ErrorCode.DAMAGED, f"it is damaged or truncated ({type(error).__name__})")


def is_internal_error(error: Exception) -> bool:
    """Return whether `error` is a ct-phase bug, as opposed to a validation, operating system or parser error."""
    if isinstance(error, UnreadableError | UsageError | MemoryError | EOFError | struct.error):
        return False
    modules = [type(error).__module__]
    modules += [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_parser = any(module.partition(".")[0] in _PARSER_PACKAGES for module in modules)
    return not (is_from_parser or (isinstance(error, OSError) and error.strerror))


def describe_internal_error(error: Exception) -> str:
    """Return the user-facing message for a ct-phase bug, and print its traceback under --debug.

    The message of `error` is omitted, because it may quote a header value.
    """
    print_debug_traceback(error)
    return f"an internal error of ct-phase ({type(error).__name__}); run ct-phase --debug for the traceback to report"


def is_debug_enabled() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "") not in ("", "0")


def print_debug_traceback(error: BaseException) -> None:
    if is_debug_enabled():
        traceback.print_exception(error)


def describe_system_error(error: Exception) -> str:
    """Return the message for an operating system `error`, such as a full disk, that stopped a resumable run."""
    return f"stopped: {error}. Fix the cause, then run the same command again."


def require_extra(extra: str, additional_module: str | None = None) -> None:
    """Raise `MissingExtraError` with the install command if a module of `extra` or `additional_module` is missing."""
    required_modules = (*_EXTRA_MODULES[extra], additional_module)
    if missing := [module for module in required_modules if module and find_spec(module) is None]:
        raise MissingExtraError(
            f'This feature requires {", ".join(missing)}. In your clone of ct-phase, run: pip install ".[{extra}]"'
        )
