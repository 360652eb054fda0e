"""Training inputs: manifests, the paper's three datasets, folds and embedding tables."""
