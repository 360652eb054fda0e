"""Input sources (files, DICOMweb servers and memory), and the index of their items."""
