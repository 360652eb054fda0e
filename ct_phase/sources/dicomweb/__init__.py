"""Reads series from a PACS through DICOMweb (PS3.18). Only metadata and the requested frames are retrieved."""
