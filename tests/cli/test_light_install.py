import os
import runpy

from builders import ROOT, create_isolated_python, run_command


def test_light_install_runs_supported_commands_and_names_missing_extras(tmp_path):
    list_requirements = runpy.run_path(ROOT / "install_light.py")["list_requirements"]
    light_python, pacs_python = (
        create_isolated_python(list_requirements(has_pacs), tmp_path / name)
        for name, has_pacs in (("light", False), ("pacs", True))
    )
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "cwd": tmp_path}
    command = (light_python, "-m", "ct_phase")

    assert "late arterial" in run_command(*command, "demo", "--save", "study", **options).stdout
    run_command(*command, "sort", "study", "--phase", "arterial", "--convert", "nifti", "--output", "out", **options)
    assert len(list(tmp_path.glob("out/**/volume.nii.gz"))) == 1
    run_command(light_python, "-c", "import ct_phase.apps.review_server", **options)
    run_command(pacs_python, "-c", "import ct_phase.service.server, ct_phase.sources.dicomweb.listing", **options)
    assert ".[torch]" in run_command(*command, "predict", "study", "--device", "cuda", check=False, **options).stderr
    assert ".[pacs]" in run_command(*command, "serve", "--spool", "spool", check=False, **options).stderr
