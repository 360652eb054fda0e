"""Writes studies to a directory tree in hanging order. The source files are never modified."""
