"""Interrupted, crashed, hung and distributed batch runs. Workers block at a known series to avoid race conditions."""

import os
import resource
import signal
import subprocess
import sys
import zipfile
from functools import partial

import psutil
import pytest
import SimpleITK
from builders import (
    COMMAND,
    build_dicom_series,
    build_nifti,
    build_volume,
    find_free_port,
    run_command,
    wait_until,
    write_datasets,
)
from pydicom import uid
from stub_model import create_blocking_environment, create_faulty_environment, create_hook_environment, write_stub_model

from ct_phase import predict, read_results
from ct_phase.batch.runs import update_results
from ct_phase.inference.engine import Engine
from ct_phase.phases import PHASES

ROW_COUNT = 15
ROW_COUNT_BEFORE_SIZE = {97: 0, 98: 4, 99: 10}  # three series have a unique matrix size, at which workers can block


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive")
    for index in range(12):
        size = {0: 97, 3: 98, 8: 99}.get(index, 96)
        datasets = build_dicom_series(PHASES[index % 3], study=str(index), size=size, SeriesDescription="arterial")
        if index % 4 == 0:
            datasets += build_dicom_series(
                study=str(index), size=size, AcquisitionNumber=2, SOPInstanceUID=uid.generate_uid()
            )
        write_datasets(datasets, directory / f"{index:02d}")
    return directory


@pytest.fixture(scope="module", params=["csv", "jsonl"])
def completed_output(engine, archive, tmp_path_factory, request):
    update_results(engine, archive, output := tmp_path_factory.mktemp("finished") / f"results.{request.param}")
    return output


@pytest.fixture
def build_command(stub_model):
    return lambda *arguments: [*COMMAND, "predict", "--model", stub_model, "--output", *arguments]


def wait_for_rows(path, count):
    wait_until(lambda: path.exists() and len(path.read_bytes().splitlines()) >= count + (path.suffix == ".csv"))


def kill_and_wait_for_workers(process, gate):
    workers = psutil.Process(process.pid).children()
    process.kill()
    gate.unlink()
    wait_until(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))


def test_completed_output_is_summarized_and_not_modified(cli, stub_model, archive, completed_output):
    before = completed_output.read_bytes()
    status, stdout, stderr = cli("predict", archive, "--output", completed_output, "--model", stub_model)
    assert (status, stdout, completed_output.read_bytes()) == (0, "", before)
    assert "Status: 15 ok" in stderr and "8 of 12 that name a phase disagree" in stderr
    assert os.listdir(completed_output.parent) == [completed_output.name]


def test_repeatedly_killed_run_produces_identical_output(build_command, archive, completed_output, tmp_path):
    output = tmp_path / completed_output.name
    for size, row_count in ROW_COUNT_BEFORE_SIZE.items():
        environment, gate = create_blocking_environment(tmp_path, size)
        with subprocess.Popen(build_command(output, archive), env=environment) as process:
            wait_for_rows(output, row_count)
            kill_and_wait_for_workers(process, gate)
        assert len(read_results(output)) == row_count
    run_command(*build_command(output, archive))
    assert output.read_bytes() == completed_output.read_bytes()


def test_killed_rerun_preserves_rows_and_user_columns(build_command, engine, tmp_path):
    (export := tmp_path / "export").mkdir()
    build_nifti(build_volume("venous")).to_filename(export / "a.nii")
    update_results(engine, export, output := tmp_path / "results.csv")
    header, row = output.read_text().splitlines()
    output.write_text(f"{header},note\n{row},mine\n")
    build_nifti(build_volume("arterial")[1:]).to_filename(export / "a.nii")
    build_nifti(build_volume(size=97)).to_filename(export / "b.nii")
    environment, gate = create_blocking_environment(tmp_path, 97)
    with subprocess.Popen(build_command(output, export), env=environment) as process:
        wait_for_rows(output, 2)
        kill_and_wait_for_workers(process, gate)
    update_results(engine, export, output)
    assert [(r["label"], r.get("note")) for r in read_results(output)] == [("arterial", "mine"), ("venous", None)]


def test_output_truncated_at_any_offset_is_completed(engine, tmp_path, completed_output):
    write_datasets(
        build_dicom_series("arterial", SpecificCharacterSet="ISO_IR 192", SeriesDescription="früh")
        + build_dicom_series(AcquisitionNumber=2),
        tmp_path / "é",
    )
    update_results(engine, tmp_path / "é", output := tmp_path / completed_output.name)
    complete_content = output.read_bytes()
    boundary_offsets = [offset for offset, byte in enumerate(complete_content) if byte == ord("\n") or byte > 127]
    for length in {
        *range(0, len(complete_content), 37),
        *(end + step for end in boundary_offsets for step in (-2, -1, 0, 1, 2)),
    }:
        output.write_bytes(complete_content[:length])
        update_results(engine, tmp_path / "é", output)
        assert output.read_bytes().strip() == complete_content.strip(), length


def test_full_disk_leaves_no_truncated_row(build_command, archive, completed_output, tmp_path):
    # The limit is per file, so pad the output with blank lines to make it reach the limit first.
    rows, output = completed_output.read_bytes().splitlines(keepends=True), tmp_path / completed_output.name
    initial_content = b"".join(rows[:3]) + b"\n" * 300_000
    output.write_bytes(initial_content)
    for limit in (5000, len(initial_content) + 2000):
        limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        process = run_command(*build_command(output, archive), check=False, preexec_fn=limit_file_size, env=environment)
        assert (process.returncode, "Traceback" in process.stderr) == (1, False)
        assert output.read_bytes().startswith(initial_content) and output.read_bytes().endswith(b"\n")
    assert len(output.read_bytes()) > len(initial_content)
    run_command(*build_command(output, archive))
    assert read_results(output) == read_results(completed_output)


@pytest.mark.parametrize("content", [b"name,age\nx,3\n", b"my notes", b'{"id": 1}\n', b'{"id": "mine"}', b"\xff\xfe\n"])
@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_unrecognized_output_file_is_not_modified(engine, archive, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match="left as it is"):
        update_results(engine, archive, tmp_path / name)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [(name, content)]


def test_output_of_different_model_is_rejected(cli, archive, completed_output):
    before = completed_output.read_bytes()
    status, _, stderr = cli("predict", archive, "--output", completed_output)
    assert (status, "holds the results of" in stderr, completed_output.read_bytes()) == (2, True, before)


def test_concurrent_run_with_same_output_is_rejected(build_command, engine, archive, tmp_path):
    environment, gate = create_blocking_environment(tmp_path, 98)
    with subprocess.Popen(build_command(tmp_path / "a.csv", archive), env=environment):
        wait_for_rows(tmp_path / "a.csv", ROW_COUNT_BEFORE_SIZE[98])
        try:
            with pytest.raises(ValueError, match="another run"):
                update_results(engine, archive, tmp_path / "a.csv")
        finally:
            gate.unlink()


@pytest.mark.parametrize(
    ("fault_statement", "code"),
    [("os.abort()", "crashed"), ("time.sleep(999)", "timed_out"), ("1 / 0", "internal_error")],
)
def test_worker_fault_produces_one_error_row_that_rerun_replaces(
    build_command, engine, archive, tmp_path, fault_statement, code
):
    output = tmp_path / "a.csv"
    process = run_command(
        *build_command(output, archive, "--timeout", 3),
        check=False,
        env=create_faulty_environment(tmp_path, 98, fault_statement),
    )
    assert (process.returncode, [r["codes"] for r in read_results(output) if r["status"] != "ok"]) == (1, [[code]])
    summary = update_results(engine, archive, output)
    assert (summary.failed, summary.statuses) == (False, {"ok": ROW_COUNT})


def test_model_loading_is_excluded_from_timeout(build_command, archive, tmp_path):
    environment = create_hook_environment(tmp_path, "onnxruntime", "time.sleep(2.5)")
    assert "15 ok" in run_command(*build_command(tmp_path / "a.csv", archive, "--timeout", 2), env=environment).stderr


def test_sigint_removes_temporary_files(build_command, tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(build_volume()), tmp_path / "a.nrrd")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        zip_file.write(tmp_path / "a.nrrd", "a.nrrd")
    (temporary_directory := tmp_path / "scratch").mkdir()
    environment = create_hook_environment(
        tmp_path, "SimpleITK", "module.ImageFileReader.Execute = lambda self: time.sleep(999)"
    )
    environment["TMPDIR"] = str(temporary_directory)
    restore_sigint_handler = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        build_command(tmp_path / "a.csv", tmp_path / "a.zip"), env=environment, preexec_fn=restore_sigint_handler
    ) as process:
        wait_until(lambda: list(temporary_directory.rglob("*.nrrd")))
        process.send_signal(signal.SIGINT)
    assert (process.returncode, list(temporary_directory.iterdir())) == (130, [])


@pytest.mark.slow
def test_cluster_tolerates_worker_loss_and_reloads_overwritten_model(archive, tmp_path):
    from distributed import Client

    port, model = find_free_port(), write_stub_model(tmp_path / "model")
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [[*dask, "scheduler", "--port", str(port), *loopback_options]]
    commands += [[*dask, "worker", address, "--nthreads", "1", "--no-nanny", *loopback_options]] * 2
    environment, gate = create_blocking_environment(tmp_path, 98)
    processes = [
        subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path, env=environment) for command in commands
    ]
    try:
        with Client(address, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        output = tmp_path / "cluster.csv"
        processes.append(
            subprocess.Popen(
                [*COMMAND, "predict", archive, "--output", output, "--model", model, "--scheduler", address]
            )
        )
        wait_for_rows(output, 2)
        kill_and_wait_for_workers(processes[1], gate)
        assert processes[-1].wait(120) == 0
        assert read_results(output) == list(predict(archive, model=model))

        write_stub_model(model, labels=list("abcd"))
        assert [record["label"] for record in predict(archive / "01", model=model, scheduler=address)] == ["b"]
    finally:
        gate.unlink(missing_ok=True)
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_worker_count_includes_workers_added_to_cluster(stub_model):
    from distributed import LocalCluster

    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    cluster = LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback_options)
    with cluster, Engine(stub_model, scheduler=cluster.scheduler_address) as engine:
        assert engine.pool.worker_count == 1
        cluster.scale(3)
        wait_until(lambda: engine.pool.worker_count == 3, timeout_s=20)
