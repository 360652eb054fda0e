"""The checkpoint format version, and model fingerprints: short digests that are the same in torch and NumPy."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

FORMAT_VERSION = 2

# Configuration keys that change a model's predictions without changing its weights.
_SETTING_KEYS = ("preprocessing", "pooling", "clip_quantiles", "id2label", "temperature", "review_threshold")
_NESTED_SETTING_KEYS = ("encoder_config", "head_config", "backbone_arguments")
_WEIGHTS_DIGIT_COUNT, _NESTED_DIGIT_COUNT = 12, 4


def check_format(version: int) -> None:
    """Raise `ValueError` if the checkpoint format `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise ValueError(f"it has checkpoint format {version}, from a newer ct-phase; upgrade to load it")


def compute_fingerprint(weights: Iterable[tuple[str, np.ndarray]], config: Mapping[str, Any]) -> str:
    """Return a hex digest of `weights` and of the settings in `config` that affect predictions.

    `weights` are `(name, array)` pairs sorted by name. They are hashed as float32, whatever their stored dtype.
    """
    is_classifier = config.get("review_threshold") is not None
    # On an encoder, id2label is only transformers' placeholder.
    setting_keys = [key for key in _SETTING_KEYS if is_classifier or key != "id2label"]
    digest = hashlib.sha256(_serialize_settings(config, setting_keys))
    for _, values in weights:
        digest.update(np.ascontiguousarray(values, np.float32).data)
    has_nested = any(config.get(key) for key in _NESTED_SETTING_KEYS)
    nested_digest = compute_settings_digest(config, _NESTED_SETTING_KEYS)[:_NESTED_DIGIT_COUNT] if has_nested else ""
    return digest.hexdigest()[:_WEIGHTS_DIGIT_COUNT] + nested_digest


def is_same_model(stored: str, actual: str) -> bool:
    """Return whether `stored` and `actual`, two fingerprints or `name@fingerprint` strings, identify the same model.

    Tables, heads and result files of format 1 store only the leading digits, which exclude the nested settings.
    """
    has_only_weights_digits = len(stored.rpartition("@")[2]) == _WEIGHTS_DIGIT_COUNT
    return actual.startswith(stored) if has_only_weights_digits else stored == actual


def compute_settings_digest(config: Mapping[str, Any], keys: Iterable[str]) -> str:
    """Return a 16-digit hex digest of the values of `keys` in `config`, ignoring those that are None or missing."""
    return hashlib.sha256(_serialize_settings(config, keys)).hexdigest()[:16]


def _serialize_settings(config: Mapping[str, Any], keys: Iterable[str]) -> bytes:
    settings = {key: config[key] for key in keys if config.get(key) is not None}
    normalized = json.loads(json.dumps(settings))  # as in config.json: keys become strings, and tuples lists
    return json.dumps(normalized, sort_keys=True).encode()
