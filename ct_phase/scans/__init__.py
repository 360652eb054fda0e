"""Scans as oriented, lazily decoded slices in Hounsfield units, and their validation. Does not import torch."""
