"""The DICOM reader: `tags` parses files, `headers` extracts frames, `series` stacks them, `pixels` decodes them."""
