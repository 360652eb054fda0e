"""Push with the real Hub client to a stub server on loopback, then load in a new process."""

import io
import json
import os
import subprocess
import sys
import threading
import urllib.request

import numpy as np
import pytest
import torch
from builders import COMMAND, ROOT, create_isolated_python, find_free_port, run_command, wait_for_server
from huggingface_hub import DatasetCard, ModelCard, SpaceCard
from loopback_hub import Hub
from pyarrow import parquet
from transformers import AutoImageProcessor, AutoModel

pytestmark = pytest.mark.slow  # Every step imports torch in a new process.

IMPORT_TINY_MODELS_CODE = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import tiny_models"
# In this script `import ct_phase` fails, as it does when the package is not installed.
REMOTE_CODE_SCRIPT = """
import sys, numpy, torch
sys.modules["ct_phase"] = None
from transformers import AutoImageProcessor, AutoModel
def load_model(name):
    return AutoModel.from_pretrained(name, trust_remote_code=True), AutoImageProcessor.from_pretrained(name, trust_remote_code=True)
model, processor = load_model("org/bert")
model.save_pretrained("resaved")
hu = numpy.random.default_rng(0).normal(50, 100, (6, 64, 64))
print([m(**p(hu, spacing=(5, 4, 4), return_tensors="pt")).logits[0].tolist() for m, p in ((model, processor), load_model("resaved"))])
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub_variables = {
            "HF_ENDPOINT": hub.address,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "hf_test",
        }
        hub.options = {
            "env": os.environ | hub_variables | {"HF_HOME": str(tmp_path_factory.mktemp("home"))},
            "cwd": tmp_path_factory.mktemp("cwd"),
        }
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def trained_model(hub, table, tmp_path_factory):
    """Publish `table`, train a head on the published copy, push the head, and return its output directory."""
    run_command(*COMMAND, "publish", table, "org/table", **hub.options)
    options = (
        "--output",
        output := tmp_path_factory.mktemp("run"),
        "--folds",
        2,
        "--epochs",
        2,
        "--push-to-hub",
        "org/bert",
    )
    run_command(sys.executable, ROOT / "train/train_phase.py", "--data", "org/table", *options, **hub.options)
    return output


def test_published_repositories_are_private_and_contain_no_patient_ids_or_paths(hub, trained_model, table):
    assert hub.private["org/table"] and hub.private["org/bert"]
    rows = parquet.read_table(io.BytesIO(hub.files["org/table"]["data/train-00000.parquet"])).drop_columns("embeddings")
    assert (rows.column_names, len(rows), len(rows["patient"].unique())) == (["id", "patient", "phase"], 24, 6)
    published_bytes = b"".join(
        [*hub.files["org/table"].values(), *hub.files["org/bert"].values(), str(rows.to_pylist()).encode()]
    )
    assert not any(secret.encode() in published_bytes for secret in ("SECRET", str(table.parent), str(ROOT)))
    assert not any(name.endswith((".csv", ".pt")) for name in hub.files["org/bert"])


def test_cards_contain_metadata_and_training_metrics(hub, trained_model):
    metrics, card = (
        json.loads((trained_model / "metrics.json").read_text()),
        ModelCard(hub.files["org/bert"]["README.md"].decode()),
    )
    assert card.data.library_name == "transformers"
    assert f"{metrics['right']} of 24 scans right (6 patients), macro F1 {metrics['macro_f1']:.3f}" in card.text
    card = DatasetCard(hub.files["org/table"]["README.md"].decode())
    assert card.data.configs and "24 scans of 6 patients" in card.text


def test_every_model_is_pushed_and_loads_without_trust_remote_code(hub, trained_model, study):
    code = f"""
import sys, ct_phase
from transformers import AutoModel, pipeline
sys.path.append({str(ROOT / "tests")!r})
import tiny_models
print(type(AutoModel.from_pretrained("org/bert")).__module__, len(pipeline("ct-phase", model="org/bert")({str(study)!r})))
baseline = ct_phase.CTPhase3DModel(ct_phase.CTPhase3DConfig(architecture="mc3_18"))
for name, model in {{"encoder": tiny_models.build_encoder(), "head": tiny_models.build_head(), "baseline": baseline, "bundled": pipeline("ct-phase").model}}.items():
    model.push_to_hub(f"org/{{name}}")
    assert AutoModel.from_pretrained(f"org/{{name}}").fingerprint() == model.fingerprint()
"""
    assert run_command(sys.executable, "-c", code, **hub.options).stdout == "ct_phase.models.modeling_phase 4\n"
    for name in ("encoder", "head", "baseline", "bundled"):
        assert hub.private[f"org/{name}"]
        assert "ct-phase" in ModelCard(hub.files[f"org/{name}"]["README.md"].decode()).data.tags


def test_remote_code_gives_same_logits_without_package(hub, trained_model):
    hu = np.random.default_rng(0).normal(50, 100, (6, 64, 64))
    inputs = AutoImageProcessor.from_pretrained(trained_model)(hu, spacing=(5, 4, 4), return_tensors="pt")
    remote_logits = json.loads(run_command(sys.executable, "-c", REMOTE_CODE_SCRIPT, **hub.options).stdout)
    torch.testing.assert_close(
        torch.tensor(remote_logits), AutoModel.from_pretrained(trained_model)(**inputs).logits.expand(2, -1)
    )


def test_publishing_to_public_repository_requires_public_flag(hub, trained_model):
    run_command(*COMMAND, "publish", trained_model, "org/public", "--public", **hub.options)
    process = run_command(*COMMAND, "publish", trained_model, "org/public", check=False, **hub.options)
    assert (hub.private["org/public"], process.returncode, "exists and is public" in process.stderr) == (False, 2, True)


def test_push_accepts_standard_options_without_create_permission(hub):
    run_command(
        sys.executable,
        "-c",
        f"{IMPORT_TINY_MODELS_CODE}; tiny_models.build_model().push_to_hub('org/existing')",
        **hub.options,
    )
    code = f"""{IMPORT_TINY_MODELS_CODE}
from transformers import AutoModel
model = tiny_models.build_model(heads=3)
model.push_to_hub("org/existing", tags=["liver"], max_shard_size="20KB", private=False)
assert AutoModel.from_pretrained("org/existing").fingerprint() == model.fingerprint()
"""
    hub.create_error_status = 402
    try:
        assert "stays private" in run_command(sys.executable, "-c", code, **hub.options).stderr
    finally:
        hub.create_error_status = None
    files = hub.files["org/existing"]
    assert "model.safetensors.index.json" in files and "model.safetensors" not in files
    assert {"ct-phase", "liver"} <= set(ModelCard(files["README.md"].decode()).data.tags)


def test_published_space_starts_from_published_files_only(hub, tmp_path):
    run_command(*COMMAND, "publish", ROOT / "spaces_app", "org/space", **hub.options)
    (space_directory := tmp_path / "space").mkdir()
    for name, content in hub.files["org/space"].items():
        (space_directory / name).write_bytes(content)
    card = SpaceCard.load(space_directory / "README.md")
    assert (hub.private["org/space"], card.data.sdk) == (True, "gradio")
    python = create_isolated_python(
        [*(space_directory / "requirements.txt").read_text().split(), card.data.sdk], tmp_path / "environment"
    )
    for absent_module in ("ct_phase", "hatchling"):
        assert run_command(python, "-c", f"import {absent_module}", check=False, cwd=space_directory).returncode
    port = find_free_port()
    with subprocess.Popen([python, card.data.app_file, "--port", str(port)], cwd=space_directory) as space_process:
        try:
            wait_for_server(space_process, port)
            assert b"Aorta" in urllib.request.urlopen(f"http://127.0.0.1:{port}/ct-phase/example").read()
        finally:
            space_process.kill()
