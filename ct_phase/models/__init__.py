"""Configurations, models and the image processor. Flat and self-contained, so that it works as Hub remote code."""
