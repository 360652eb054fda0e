"""The record type, and pure functions that match, migrate, order and summarize records."""
