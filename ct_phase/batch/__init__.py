"""Classifies an export into one result file, and updates that file incrementally on a rerun."""
