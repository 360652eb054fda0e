"""The inference engine, which converts inputs to records."""
