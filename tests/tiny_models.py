"""Models small enough to build in a test, and a labeled dataset to train them on."""

import torch
from builders import build_nifti, build_volume

from ct_phase import CTMAEConfig, CTMAEEncoder, CTPhaseBertConfig, CTPhaseBertForSequenceClassification, CTPhaseModel
from ct_phase.phases import PHASES


def build_mae_config(**overrides):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "decoder_hidden_size": 8}
    decoder = {"decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
    return CTMAEConfig(**{"preprocessing": {"size": 32}, "patch_size": 8} | sizes | decoder | overrides)


def build_encoder(seed=0, **overrides):
    torch.manual_seed(seed)
    return CTMAEEncoder(build_mae_config(**overrides)).eval()


def build_head(seed=0, **overrides):
    torch.manual_seed(seed)
    sizes = {"embedding_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CTPhaseBertConfig(**sizes | {"intermediate_size": 16, "initializer_range": 0.5} | overrides)
    return CTPhaseBertForSequenceClassification(config).eval()


def build_model(heads=2):
    return CTPhaseModel.from_parts(build_encoder(), [build_head(seed) for seed in range(heads)])


def write_manifest(directory, patients=6, phases=PHASES):
    """Write one phantom per patient and phase, with varying slice counts, and return the path of their labels.csv."""
    rows = ["path,patient,phase"]
    for patient in range(patients):
        for phase in phases:
            build_nifti(build_volume(phase, patient)[patient % 3 :]).to_filename(
                directory / f"SECRET{patient}-{phase}.nii.gz"
            )
            rows.append(f"SECRET{patient}-{phase}.nii.gz,SECRET{patient},{phase}")
    (directory / "labels.csv").write_text("\n".join(rows) + "\n")
    return directory / "labels.csv"
