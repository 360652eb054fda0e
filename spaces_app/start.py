"""Starts the published Space from the wheel in this file's directory.

The Hub installs requirements.txt before it copies a Space's files, so the wheel cannot be listed there.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as package_directory:
        for wheel in Path(__file__).parent.glob("ct_phase-*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(package_directory)
        sys.path.insert(0, package_directory)
        from app import main

        main()
