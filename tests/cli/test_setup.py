"""The interpreter that ./run selects, and the dependencies that pyproject.toml declares."""

import ast
import os
import shutil
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from builders import ROOT, run_command
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BASE_PYTHON = Path(sys.executable).resolve()


@pytest.fixture
def clone(tmp_path):
    """Return a repository clone whose install_light.py writes a stub `ct-phase` script and installs no packages."""
    (clone := tmp_path / "my clone").mkdir()
    for name in ("run", ".python-version", "pyproject.toml"):
        shutil.copy2(ROOT / name, clone)
    (clone / "install_light.py").write_text(
        "import pathlib, sys\n"
        "script = pathlib.Path(sys.prefix, 'bin/ct-phase')\n"
        "script.write_text('#!/bin/sh\\npython -V')\n"
        "script.chmod(0o755)\n"
    )
    return clone


@pytest.fixture
def environment(tmp_path):
    """Return environment variables whose PATH contains the shell utilities but no Python."""
    (bin_directory := tmp_path / "bin").mkdir()
    for name in ("bash", "dirname", "grep", "touch", "tr"):
        (bin_directory / name).symlink_to(shutil.which(name))
    return {"PATH": str(bin_directory), "HOME": str(tmp_path)}


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_run_reports_missing_interpreter_in_one_line(clone, environment):
    process = run_command(clone / "run", "ct-phase", "demo", env=environment, check=False)
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert f"needs Python {PYTHON_VERSION}: install it" in line


@pytest.mark.parametrize("installation", ["pyenv shim", "pyenv without shims"])
def test_run_finds_interpreter_from_any_directory_and_rebuilds_outdated_venv(
    clone, environment, tmp_path, installation
):
    if installation == "pyenv shim":
        write_script(tmp_path / "bin/python3", f'[ -f .python-version ] && exec {BASE_PYTHON} "$@"')
    else:
        write_script(tmp_path / f".pyenv/versions/{PYTHON_VERSION}.1/bin/python", f'exec {BASE_PYTHON} "$@"')
    for name in ("python", "pip", "ct-phase"):
        write_script(clone / ".venv/bin" / name, "echo Python 3.11.7")
    (clone / ".venv/pyvenv.cfg").write_text("version = 3.11.7\n")
    (clone / ".venv/.installed-light").touch()

    first_run, second_run = (
        run_command(clone / "run", "ct-phase", "demo", env=environment, cwd=os.sep) for _ in range(2)
    )
    assert first_run.stdout.startswith(f"Python {PYTHON_VERSION}.") and "Installing" in first_run.stderr
    assert (second_run.stdout, second_run.stderr) == (first_run.stdout, "")


def test_deployments_use_project_python_version():
    assert PROJECT["requires-python"] == f">={PYTHON_VERSION}"
    assert f"FROM python:{PYTHON_VERSION}-slim" in (ROOT / "deploy/Containerfile").read_text()
    assert f'python_version: "{PYTHON_VERSION}"' in (ROOT / "hub_cards/space.md").read_text()


def iter_imported_modules(directories):
    for path in (path for directory in directories for path in (ROOT / directory).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    extras = [requirements for name, requirements in PROJECT["optional-dependencies"].items() if name != "dev"]
    declared = {
        canonicalize_name(Requirement(text).name) for texts in (PROJECT["dependencies"], *extras) for text in texts
    }
    distributions = metadata.packages_distributions()
    modules = set(iter_imported_modules(["ct_phase", "train", "spaces_app"])) - {"ct_phase", "app"}
    undeclared = [
        module
        for module in modules - sys.stdlib_module_names
        if declared.isdisjoint(map(canonicalize_name, distributions[module]))
    ]
    assert undeclared == []
