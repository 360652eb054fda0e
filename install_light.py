"""Install ct-phase into the current Python without torch, which suffices for demo, predict, review, sort and serve."""

import argparse
import subprocess
import sys
import tomllib
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parent


def list_requirements(pacs: bool) -> list[str]:
    """Return the dependencies in pyproject.toml except torch, plus those of the `pacs` extra if `pacs` is set."""
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    requirements = [name for name in project["dependencies"] if name != "ct-phase[torch]"]
    return [*requirements, *(project["optional-dependencies"]["pacs"] if pacs else [])]


def main(pacs: bool, editable: bool) -> None:
    """Check the Python version, then install the dependencies and the package."""
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    if not sys.version.startswith(f"{version}."):
        sys.exit(f"ct-phase needs Python {version}, and this is {sys.version.split()[0]}: run python{version} instead")
    run_pip_install(*list_requirements(pacs))
    run_pip_install("--no-deps", *(["--editable"] if editable else []), str(REPOSITORY_ROOT))


def run_pip_install(*arguments: str) -> None:
    """Run `pip install` with `arguments`, and exit with its status if it fails."""
    # Without --no-warn-conflicts, pip warns that the torch dependency of ct-phase is not installed.
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments]
    if exit_status := subprocess.call(command):
        sys.exit(exit_status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pacs", action="store_true", help="also install the dependencies of serve and DICOMweb URLs")
    parser.add_argument("--editable", action="store_true", help="install this clone in editable mode instead of a copy")
    main(**vars(parser.parse_args()))
