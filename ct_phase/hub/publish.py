"""Uploads a model, an embedding table or the Space to the Hub.

The files to upload are generated in a staging directory. The run directory is never copied, because its predictions,
checkpoints and logs contain patient ids and paths.
"""

import logging
import shutil
import tempfile
import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ct_phase.errors import UsageError, require_extra
from ct_phase.evaluation.schema import METRICS_FILE, read_metrics
from ct_phase.hub.cards import render_card, write_card

_SCANS_PER_SHARD = 256

logger = logging.getLogger(__name__)


def publish_directory(directory: Path, repo_id: str, private: bool = True) -> str:
    """Upload `directory`, the output of a training script or spaces_app/, to `repo_id`, and return the URL."""
    if (directory / "table.json").exists():
        return _upload_staged_files(
            repo_id, "dataset", private, lambda staging_directory: _stage_table(directory, staging_directory, repo_id)
        )
    if (directory / "config.json").exists():
        from ct_phase.runtimes.torch_runtime import load_model

        return publish_model(load_model(directory, "cpu"), repo_id, private)
    if (directory / "app.py").exists():
        return _upload_staged_files(
            repo_id, "space", private, lambda staging_directory: _stage_space(directory, staging_directory)
        )
    raise UsageError(f"{directory} is not a model (config.json), an embedding table (table.json) or the Space (app.py)")


def publish_model(
    model: Any,
    repo_id: str,
    private: bool | None = True,
    token: str | None = None,
    tags: Sequence[str] | None = None,
    max_shard_size: int | str | None = None,
    **commit_options: Any,
) -> str:
    """Upload `model` and its model card to `repo_id`, and return the URL.

    A new repository is private unless `private` is False. `commit_options` accepts `commit_message`,
    `commit_description`, `revision` and `create_pr`.
    """

    def stage_files(staging_directory: Path) -> None:
        model.save_pretrained(staging_directory, **({"max_shard_size": max_shard_size} if max_shard_size else {}))
        write_card(model, staging_directory, _read_run_metrics(model), repo_id)
        _add_tags(
            staging_directory / "README.md",
            [*(model.model_tags or []), *([tags] if isinstance(tags, str) else tags or [])],
        )

    return _upload_staged_files(repo_id, "model", private is not False, stage_files, token, **commit_options)


def _add_tags(readme_path: Path, tags: Sequence[str]) -> None:
    card = ModelCard.load(readme_path)
    card.data.tags = list(dict.fromkeys([*card.data["tags"], *tags]))
    card.save(readme_path)


def _read_run_metrics(model: Any) -> dict[str, Any] | None:
    """Return the metrics of the run that `model` was loaded from, or None if there are none or it was modified."""
    run_directory = Path(model.name_or_path)
    if not model.name_or_path or not (run_directory / METRICS_FILE).exists():
        return None
    is_unchanged = type(model).from_pretrained(run_directory).fingerprint() == model.fingerprint()
    return read_metrics(run_directory) if is_unchanged else None


def _stage_table(directory: Path, staging_directory: Path, repo_id: str) -> None:
    """Write the embedding table in `directory` to `staging_directory`, shuffled and with anonymized ids."""
    require_extra("train")
    from pyarrow import parquet

    from ct_phase.data.embedding_tables import (
        ENCODER_DIRECTORY,
        EmbeddingTable,
        build_arrow_table,
        write_table_description,
    )

    table = EmbeddingTable.from_location(directory)
    metadata = table.read_metadata()
    # Ids are counters in a random order, because the hash of a short patient id could be reversed by brute force.
    row_order = np.random.default_rng().permutation(len(metadata)).tolist()
    patient_aliases = {
        patient: f"group-{index}"
        for index, patient in enumerate(dict.fromkeys(metadata[row]["patient"] for row in row_order))
    }
    (staging_directory / "data").mkdir()
    for start in range(0, len(row_order), _SCANS_PER_SHARD):
        rows = row_order[start : start + _SCANS_PER_SHARD]
        anonymized_rows = [
            {
                "id": f"scan-{index}",
                "patient": patient_aliases[metadata[row]["patient"]],
                "phase": metadata[row]["phase"],
            }
            for index, row in enumerate(rows, start)
        ]
        shard = build_arrow_table(anonymized_rows, [table.get_embeddings(row) for row in rows])
        parquet.write_table(
            shard, staging_directory / "data" / f"train-{start // _SCANS_PER_SHARD:05d}.parquet", row_group_size=16
        )
    encoder = table.load_encoder()
    encoder.save_pretrained(staging_directory / ENCODER_DIRECTORY)
    write_table_description(staging_directory, table.encoder_fingerprint, table.embedded_in)
    card = render_card(
        "table",
        repo_id=repo_id,
        phases=Counter(scan["phase"] for scan in metadata),
        patients=len(patient_aliases),
        slices=int(table.count_slices_per_scan().sum()),
        features=encoder.embedding_size,
        fingerprint=table.encoder_fingerprint,
    )
    (staging_directory / "README.md").write_text(card, encoding="utf-8")


def _stage_space(directory: Path, staging_directory: Path) -> None:
    """Write the Space's scripts, a ct-phase wheel, its requirements and its card to `staging_directory`."""
    require_extra("app", additional_module="hatchling")
    from hatchling.builders.wheel import WheelBuilder

    repository_root = directory.resolve().parent
    if not (repository_root / "pyproject.toml").exists():
        raise UsageError(
            "{clone} has no pyproject.toml; publish spaces_app/ from inside a clone, because the Space "
            "includes a wheel of ct-phase"
        )
    for source in directory.iterdir():
        if source.suffix == ".py":
            shutil.copyfile(source, staging_directory / source.name)
    list(WheelBuilder(str(repository_root)).build(directory=str(staging_directory), versions=["standard"]))
    project = tomllib.loads((repository_root / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    base_requirements = [name for name in project["dependencies"] if not name.startswith("ct-phase")]
    requirements = [*base_requirements, *extras["torch"], *extras["explain"]]
    (staging_directory / "requirements.txt").write_text("\n".join(requirements) + "\n")
    (staging_directory / "README.md").write_text(
        render_card("space", gradio_version=version("gradio")), encoding="utf-8"
    )


def _upload_staged_files(
    repo_id: str,
    repo_type: str,
    private: bool,
    stage_files: Callable[[Path], None],
    token: str | None = None,
    **commit_options: Any,
) -> str:
    """Call `stage_files` with a temporary directory, upload that directory to `repo_id`, and return the URL."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UsageError(str(error)) from None
    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as staging_directory:
        stage_files(Path(staging_directory))
        try:
            repo_id = _create_repository(api, repo_id, repo_type, private)
            # Delete the files of a previous, larger upload, which would otherwise be read as part of this one.
            outdated_patterns = ["data/train-*.parquet", "ct_phase-*.whl", "model*.safetensors*"]
            return str(
                api.upload_folder(
                    repo_id=repo_id,
                    repo_type=repo_type,
                    folder_path=staging_directory,
                    delete_patterns=outdated_patterns,
                    **commit_options,
                )
            )
        except (UsageError, TypeError):
            raise
        except Exception as error:  # the client's HTTP errors and connection errors have no common base class
            raise ConnectionError(f"the upload to the Hub repository {repo_id} failed: {error}") from error


def _create_repository(api: HfApi, repo_id: str, repo_type: str, private: bool) -> str:
    """Create the repository if it does not exist, check its visibility against `private`, and return its full id."""
    sdk = "gradio" if repo_type == "space" else None
    repo_id = api.create_repo(repo_id, repo_type=repo_type, private=private, space_sdk=sdk, exist_ok=True).repo_id
    is_private = api.repo_info(repo_id, repo_type=repo_type).private
    if private and is_private is False:
        raise UsageError(f"{repo_id} exists and is public; to upload to it, pass --public (private=False in Python)")
    if is_private and not private:  # making it public would also expose its history
        logger.warning("%s exists and stays private; to make it public, change its settings on the Hub", repo_id)
    return repo_id
