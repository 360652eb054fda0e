import copy

import numpy as np
import pytest
import timm
import tiny_models
import torch
from builders import SPACING, build_volume
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForPreTraining,
    AutoModelForSequenceClassification,
    ViTMAEConfig,
    ViTMAEModel,
    pipeline,
)

from ct_phase import (
    CTMAEConfig,
    CTMAEEncoder,
    CTMAEForPreTraining,
    CTPhase3DConfig,
    CTPhase3DModel,
    CTPhaseBertConfig,
    CTPhaseModel,
    CTTimmConfig,
    CTTimmEncoder,
    Preprocessing,
)
from ct_phase.models.fingerprint import is_same_model


def test_paper_presets_match_published_architecture():
    with torch.device("meta"):
        encoder = CTMAEEncoder(CTMAEConfig.from_preset("paper"))
        head = AutoModelForSequenceClassification.from_config(CTPhaseBertConfig.from_preset("paper"))
    assert (encoder.vit.pos_embed.shape, len(encoder.vit.blocks)) == ((1, 1025, 1024), 24)
    assert encoder.config.get_preprocessing().windows == ((50, 400),)
    config = head.config
    assert (config.num_hidden_layers, config.num_attention_heads, config.intermediate_size) == (12, 16, 4096)
    assert config.max_position_embeddings == 2048
    assert not any("word" in name for name, _ in head.named_parameters())


def test_window_maps_hu_to_unit_interval():
    assert Preprocessing().window(np.array([[-1000.0, -150, 50, 250, 900]])).tolist() == [[[0, 0, 0.5, 1, 1]]]


@given(spacing_mm=st.floats(0.3, 12), slice_count=st.integers(1, 3000))
def test_slices_are_sampled_by_distance_in_mm(spacing_mm, slice_count):
    selected_indices = Preprocessing(slice_step_mm=15, min_slices=16, max_slices=64).choose_slices(
        spacing_mm * np.arange(slice_count)
    )
    assert (
        len(selected_indices) == min(slice_count, max(16, min(64, round(slice_count * spacing_mm / 15))), 64)
        or abs(len(selected_indices) - slice_count * spacing_mm / 15) <= 1
    )
    assert selected_indices == sorted(set(selected_indices))
    assert np.ptp(np.diff(selected_indices)) <= 1 if len(selected_indices) > 1 else True


def test_body_centering_is_translation_invariant():
    preprocessing, hu = Preprocessing(size=48, field_of_view_mm=320, centre="body"), build_volume()[5]
    shifted_hu = np.pad(hu, [(40, 0), (0, 62)], constant_values=-1000)
    np.testing.assert_allclose(
        preprocessing.resample(shifted_hu, (4, 4)), preprocessing.resample(hu, (4, 4)), atol=0.01
    )


def test_encoder_is_deterministic_and_clips_each_embedding():
    slices = torch.rand(3, 1, 32, 32)
    unclipped = tiny_models.build_encoder(clip_quantiles=None)(slices).pooler_output
    clipped = tiny_models.build_encoder().train()(slices).pooler_output
    assert_close(clipped, unclipped.clamp(*unclipped.quantile(torch.tensor([0.05, 0.95]), dim=1, keepdim=True)))
    assert not torch.equal(clipped, unclipped)
    assert not torch.allclose(tiny_models.build_encoder(pooling="mean")(slices).pooler_output, clipped)


def test_position_embeddings_are_initialized_after_construction_and_reload(tmp_path):
    (constructed_model := CTMAEForPreTraining(tiny_models.build_mae_config())).save_pretrained(tmp_path)
    for model in (constructed_model, AutoModelForPreTraining.from_pretrained(tmp_path)):
        for position_embeddings in (model.vit.pos_embed, model.decoder_positions):
            assert len(position_embeddings[0].unique(dim=0)) == 17


def test_reconstruction_is_independent_of_masked_pixels():
    model, slices, noise = (
        CTMAEForPreTraining(tiny_models.build_mae_config()),
        torch.rand(2, 1, 32, 32),
        torch.rand(2, 16),
    )
    output = model(slices, noise)
    assert output.mask.mean() == 0.75
    assert_close(model(slices * (1 - output.mask), noise).reconstruction, output.reconstruction)


def test_encoder_from_vitmae_checkpoint_matches_source(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    source = ViTMAEModel(ViTMAEConfig(image_size=32, patch_size=8, mask_ratio=0.0, layer_norm_eps=1e-6, **sizes)).eval()
    source.embeddings.position_embeddings.data.normal_()
    source.save_pretrained(tmp_path)
    slices = torch.rand(2, 1, 32, 32)
    expected = source(slices.expand(-1, 3, -1, -1), noise=torch.arange(16.0).expand(2, -1)).last_hidden_state[:, 0]
    encoder = CTMAEEncoder.from_checkpoint(str(tmp_path), preprocessing={"size": 32}, clip_quantiles=None)
    assert_close(encoder(slices).pooler_output, expected, atol=1e-4, rtol=1e-4)
    larger_encoder = CTMAEEncoder.from_checkpoint(str(tmp_path), preprocessing={"size": 64})
    assert larger_encoder(torch.rand(1, 1, 64, 64)).pooler_output.isfinite().all()


def test_encoder_from_timm_checkpoint_matches_source(tmp_path):
    source = timm.create_model("vit_tiny_patch16_224", num_classes=0).eval()
    timm.models.save_for_hf(source, tmp_path, safe_serialization=True)
    encoder = CTMAEEncoder.from_checkpoint(f"local-dir:{tmp_path}", preprocessing={"size": 224}, clip_quantiles=None)
    slices = torch.rand(1, 1, 224, 224)
    assert_close(encoder(slices).pooler_output, source(slices.expand(-1, 3, -1, -1)), atol=1e-4, rtol=1e-4)


@given(
    lengths=st.lists(st.integers(1, 30), min_size=2, max_size=4),
    pooling=st.sampled_from(["mean", "attention"]),
    pad_left=st.booleans(),
    use_positions=st.booleans(),
)
def test_logits_are_independent_of_padding_and_batching(lengths, pooling, pad_left, use_positions):
    head = tiny_models.build_head(pooling=pooling, max_position_embeddings=12, use_positions=use_positions)
    scans = [torch.randn(length, 16) for length in lengths]
    padded = torch.nn.utils.rnn.pad_sequence(scans, True, torch.nan, "left" if pad_left else "right")
    batch_logits = head(padded, (~padded[..., 0].isnan()).long()).logits
    assert_close(batch_logits, torch.cat([head(scan[None]).logits for scan in scans]), atol=1e-4, rtol=1e-4)


def test_long_scan_is_subsampled_evenly():
    head, scan = tiny_models.build_head(max_position_embeddings=5), torch.randn(1, 17, 16)
    assert_close(head(scan).logits, head(scan[:, ::4]).logits)


def test_every_head_parameter_receives_gradient():
    head = tiny_models.build_head(pooling="attention")
    head(torch.randn(2, 5, 16), labels=torch.tensor([0, 3])).loss.backward()
    assert [name for name, parameter in head.named_parameters() if parameter.grad is None] == []


def test_ensemble_averages_head_probabilities():
    output = (model := tiny_models.build_model(heads=3))(torch.rand(2, 4, 1, 32, 32))
    mean_probabilities = torch.stack([head(output.slice_embeddings).logits.softmax(-1) for head in model.heads]).mean(0)
    assert_close(output.logits.softmax(-1), mean_probabilities)


def test_head_trained_on_different_encoder_is_rejected():
    with pytest.raises(ValueError, match="trained on encoder"):
        CTPhaseModel.from_parts(
            tiny_models.build_encoder(seed=1),
            [tiny_models.build_head(encoder_fingerprint=tiny_models.build_encoder().fingerprint())],
        )


def build_timm_model(backbone, **arguments):
    encoder = CTTimmEncoder(CTTimmConfig(backbone=backbone, backbone_arguments=arguments, preprocessing={"size": 32}))
    return CTPhaseModel.from_parts(encoder, [tiny_models.build_head(embedding_size=encoder.embedding_size)])


def build_baseline(architecture):
    return CTPhase3DModel(
        CTPhase3DConfig(architecture=architecture, preprocessing=CTPhase3DConfig.build_cube_preprocessing(16, 24))
    ).eval()


MODEL_FACTORIES = {
    "mae": tiny_models.build_model,
    "mobilenet": lambda: build_timm_model("mobilenetv3_small_050"),
    "swin": lambda: build_timm_model(
        "swin_tiny_patch4_window7_224", img_size=32, embed_dim=6, depths=[1, 1], num_heads=[1, 2]
    ),
    **{name: lambda name=name: build_baseline(name) for name in ("r3d_18", "mc3_18", "r2plus1d_18")},
}


@pytest.mark.parametrize("build_model", MODEL_FACTORIES.values(), ids=MODEL_FACTORIES)
def test_saved_models_load_with_auto_classes_and_pipeline(tmp_path, build_model):
    (model := build_model()).save_pretrained(tmp_path)
    loaded, processor = AutoModel.from_pretrained(tmp_path), AutoImageProcessor.from_pretrained(tmp_path)
    inputs = processor([build_volume(), build_volume()[:7]], spacing=SPACING, return_tensors="pt")
    assert (type(loaded), loaded.fingerprint()) == (type(model), model.fingerprint())
    assert_close(loaded(**inputs).logits, model(**inputs).logits)
    (record,) = pipeline("ct-phase", model=str(tmp_path))(build_volume()[:7], spacing=SPACING)
    assert list(record["scores"].values()) == pytest.approx(model(**inputs).logits[1].softmax(0).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("build_model", "auto_class"),
    [(tiny_models.build_encoder, AutoModel), (tiny_models.build_head, AutoModelForSequenceClassification)],
)
def test_encoder_and_head_save_and_load_separately(tmp_path, build_model, auto_class):
    build_model().save_pretrained(tmp_path)
    assert auto_class.from_pretrained(tmp_path).fingerprint() == build_model().fingerprint()


@pytest.mark.parametrize(
    ("config_name", "overrides"),
    [
        ("encoder_config", {"pooling": "mean"}),
        ("encoder_config", {"clip_quantiles": None}),
        ("head_config", {"use_positions": False}),
    ],
)
def test_nested_config_value_changes_fingerprint(config_name, overrides):
    model = tiny_models.build_model()
    original_fingerprint = model.fingerprint()
    getattr(model.config, config_name).update(overrides)
    assert not is_same_model(original_fingerprint, model.fingerprint())


def test_checkpoint_with_newer_format_version_is_rejected(tmp_path):
    (model := tiny_models.build_model()).config.format_version = 99
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="newer ct-phase"):
        AutoModel.from_pretrained(tmp_path)


def test_model_embeds_in_table_dtype_without_changing_weights(monkeypatch):
    model, slices = tiny_models.build_model(), torch.rand(3, 1, 32, 32)
    model.config.embedded_in, fingerprint = "bfloat16", model.fingerprint()
    assert model.encoder_dtype == torch.float32  # The CPU always uses float32.
    expected_embeddings = copy.deepcopy(model.encoder).bfloat16()(slices.bfloat16()).pooler_output.float()

    # Only the `device` property is patched; the computation still runs on the CPU.
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    assert torch.equal(model.embed(slices), expected_embeddings)
    assert model.fingerprint() == fingerprint
