"""Volumes that are stored as one array with an affine: NIfTI, Analyze, NRRD, MetaImage and in-memory arrays."""
