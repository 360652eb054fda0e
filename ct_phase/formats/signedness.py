"""Recovers negative values that a header's signedness or bit depth would turn into large positive values."""

import numpy as np

from ct_phase.formats.borders import get_corners, get_sides, select_border_runs

_MIN_DENSE_BONE_HU = 1000
_MAX_AIR_HU = -500
_MIN_SIDE_COUNT = 3  # two implants can touch two sides of a cropped plane
_NEAR_ZERO_FRACTION = 1 / 16  # the top of the unsigned range, where small negative values wrap to


def is_sign_extended(values: np.ndarray, bits_stored: int) -> bool:
    """Return whether the bits of the plane `values` above `bits_stored` hold the sign, and not an overlay."""
    if bits_stored >= 8 * values.itemsize:
        return False
    signed_values = values.view(f"i{values.itemsize}")
    if min(side.min() for side in get_sides(signed_values)) >= 0:
        return False
    high_bits = signed_values >> bits_stored
    return bool(high_bits.min() == -1 and high_bits.max() == 0)


def unwrap_negative_values(values: np.ndarray, bits_stored: int, slope: float, intercept: float) -> np.ndarray:
    """Return the plane `values` with the two's complement values that were read as unsigned made negative.

    Returns `values` itself unless its border has the sign bit set, since metal in the interior may set that bit.
    """
    if values.dtype.kind != "u" or values.itemsize == 1:
        return values
    side_maxima = [int(side.max()) for side in get_sides(values)]
    container_bits = 8 * values.itemsize
    bit_count = container_bits if max(side_maxima) >> bits_stored else min(bits_stored, container_bits)
    sign_bit, modulus = 2 ** (bit_count - 1), 2**bit_count
    # With a small slope or a large negative intercept, ordinary tissue has the sign bit set.
    if max(side_maxima) < sign_bit or sign_bit * slope + intercept < _MIN_DENSE_BONE_HU:
        return values

    has_sign_bit = values >= sign_bit
    near_zero_start = modulus * (1 - _NEAR_ZERO_FRACTION)
    is_wrapped = _find_wrapped_padding(values, sign_bit)
    requires_negative_values = intercept > _MAX_AIR_HU  # air has no unsigned representation
    min_wrapped_value = sign_bit if requires_negative_values else near_zero_start
    if not is_wrapped.any() and sum(maximum >= min_wrapped_value for maximum in side_maxima) < _MIN_SIDE_COUNT:
        return values
    # Metal that reaches the top of the range has intermediate values at its edge, unlike wrapped values.
    has_intermediate_values = (has_sign_bit & ~is_wrapped & (values < near_zero_start)).any()
    if not has_intermediate_values or (requires_negative_values and bit_count < container_bits):
        is_wrapped = has_sign_bit
    elif requires_negative_values:
        is_wrapped |= values >= near_zero_start
    return np.where(is_wrapped, values.astype(np.int64) - modulus, values)


def _find_wrapped_padding(values: np.ndarray, sign_bit: int) -> np.ndarray:
    """Return the mask of the constant regions that extend from a corner and have `sign_bit` set."""
    is_padding = np.zeros(values.shape, bool)
    corners = get_corners(values)
    for value in np.unique(corners[corners >= sign_bit]):
        region = select_border_runs(values == value)
        if region.sum() >= min(values.shape):  # bone or metal in a corner is not constant over this many pixels
            is_padding |= region
    return is_padding
