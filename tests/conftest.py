import logging
import os
import runpy
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No test may access the network; the publishing tests start a stub Hub on loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests compare float32 results, for which TF32 is too imprecise. They use the CPU unless CT_PHASE_TEST_GPU is set.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
if not os.environ.get("CT_PHASE_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def reset_logging():
    """Remove the stderr handler that an in-process command adds to the `ct_phase` logger."""
    yield
    logger = logging.getLogger("ct_phase")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("CT_PHASE_DATA", Path(__file__).parents[2] / "shared" / "ct"))
    if not (directory / "labels.csv").exists():
        pytest.skip("labels.csv was not found; set CT_PHASE_DATA to the directory of the real scans")
    return directory


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Return the directory of the synthetic four-phase study. Tests must not modify it."""
    from ct_phase.synthetic.demo_study import write_demo_study

    write_demo_study(directory := tmp_path_factory.mktemp("study"))
    return directory


@pytest.fixture(scope="session")
def classify():
    from transformers import pipeline

    import ct_phase  # noqa: F401

    return pipeline("ct-phase")


@pytest.fixture(scope="session")
def stub_model(tmp_path_factory):
    """Return a model directory for tests that must not depend on the bundled weights."""
    from stub_model import write_stub_model

    return write_stub_model(tmp_path_factory.mktemp("stub-model"))


@pytest.fixture(scope="session")
def engine(stub_model):
    from ct_phase.inference.engine import Engine

    with Engine(stub_model, workers=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def get_records(engine):
    """Return a function that classifies one input with the stub model and returns its records."""
    from ct_phase.inference.inputs import classify_inputs

    return lambda input_, **options: [
        result.record for results in classify_inputs(engine, [input_], **options) for result in results
    ]


@pytest.fixture
def cli(capsys):
    """Return a function that runs `ct-phase` in this process and returns its exit status, stdout and stderr."""
    from ct_phase.cli import main

    def run_cli(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run_cli


@pytest.fixture
def script(monkeypatch):
    """Return a function that runs a script in train/ in this process and returns its exit status."""
    from accelerate.state import AcceleratorState
    from builders import ROOT

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        AcceleratorState._reset_state(reset_partial_state=True)  # otherwise the first mixed precision mode persists
        try:
            runpy.run_path(str(ROOT / "train" / name), run_name="__main__")
        except SystemExit as system_exit:
            return system_exit.code or 0
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
        return 0

    return run_script


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    from tiny_models import write_manifest

    return write_manifest(tmp_path_factory.mktemp("labeled"))


@pytest.fixture(scope="session")
def table(manifest, tmp_path_factory):
    """Return the directory of an embedding table of the `manifest` scans, computed by the bundled encoder."""
    from accelerate import Accelerator

    from ct_phase.data.downloads import read_labeled_scans
    from ct_phase.runtimes.selection import BUNDLED_MODEL
    from ct_phase.runtimes.torch_runtime import load_model
    from ct_phase.training.embedding import write_embedding_table

    encoder = load_model(BUNDLED_MODEL, "cpu").encoder
    write_embedding_table(
        read_labeled_scans(manifest), encoder, directory := tmp_path_factory.mktemp("table"), Accelerator()
    )
    return directory
