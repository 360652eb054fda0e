"""Hugging Face integration: the pipeline, its registration, publishing, and model and dataset cards."""
