"""The procedural phantom and the demo study. Neither is derived from patient data."""
