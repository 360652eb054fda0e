"""Scan previews, saliency, and figures that explain a predicted phase."""
