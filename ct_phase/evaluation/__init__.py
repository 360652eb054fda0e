"""Metrics, statistics, plots and the HTML report for a set of predictions. None of it needs network access."""
