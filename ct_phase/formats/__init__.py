"""File format readers: DICOM, and the formats that store a volume as one array."""
