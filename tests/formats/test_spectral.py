"""A spectral image gets the status `ok` only if its iodine contrast is that of a conventional image."""

import pytest
from builders import build_dicom_series, build_enhanced_ct, build_sequence, write_datasets

from ct_phase import best_volumes


def build_image_type_tags(value):
    return {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", value]}


def build_energy_tags(energy_kev):
    return build_image_type_tags("VMI") | {
        "MultienergyCTCharacteristicsSequence": build_sequence(MonoenergeticEnergyEquivalent=energy_kev)
    }


def build_description_tags(text):
    return {"SeriesDescription": text}


TAGS_BY_REVIEW_CODE = {
    "virtual_non_contrast": [
        *(build_image_type_tags("MAT_REMOVED"), build_image_type_tags("VNC"), {"RescaleType": "HU_MOD"}),
        *map(
            build_description_tags,
            [
                "DE_Abd_VNC 3.0",
                "GSI VUE",
                "Virtual Non-Contrast",
                "virtuell nativ",
                "VNC 70keV",
                "LiverVNC 1.5",
                "Iodine Removed [HU]",
                "Sin contraste virtual",
                "Virtual Pre-contrast",
            ],
        ),
    ],
    "unusual_energy": [
        *(
            build_energy_tags(40.0),
            build_energy_tags(100.0),
            build_image_type_tags("VMI"),
            build_image_type_tags("ME50KEV"),
            {"ImageComments": "ME 140 keV"},
        ),
        *map(
            build_description_tags,
            ["MonoE 100 keV", "ME_40keV", "Mono+ 45", "VMI_190", "Mono+ 40 Soft", "GSI Mono 40", "Abd ME40 Qr40"],
        ),
    ],
    None: [
        *(
            build_energy_tags(55.0),
            build_energy_tags(70.0),
            build_image_type_tags("VMI") | build_description_tags("MonoE 67keV"),
            build_description_tags("source for MIP"),
        ),
        *map(
            build_description_tags,
            [
                "Abd 100 kV",
                "revue",
                "Vue axiale",
                "DE mixed 0.6",
                "Iodine 350",
                "VMI 70 Standard",
                "Monoenergetic Plus 70",
                "67,5 keV",
                "time 40",
            ],
        ),
        build_description_tags("CTA thin, MIP follows") | {"SliceThickness": 0.625},
    ],
}


@pytest.mark.parametrize(
    ("code", "tags"), [(code, tags) for code, tag_sets in TAGS_BY_REVIEW_CODE.items() for tags in tag_sets]
)
def test_spectral_tags_determine_review_code(get_records, tmp_path, code, tags):
    (record,) = get_records(write_datasets(build_dicom_series(**tags), tmp_path))
    assert (record["status"], record["codes"]) == (("review", [code]) if code else ("ok", []))


def test_true_non_contrast_volume_is_preferred_to_thinner_virtual_one(get_records, tmp_path):
    write_datasets(build_dicom_series("non-contrast", 1), tmp_path / "true")
    write_datasets(
        build_dicom_series(
            "non-contrast", 2, ImagePositionPatient=lambda i: [0, 0, 19 * i], **build_image_type_tags("MAT_REMOVED")
        ),
        tmp_path / "virtual",
    )
    assert [record["series_number"] for record in best_volumes(get_records(tmp_path), "non-contrast")] == [1]


def test_energies_in_one_enhanced_ct_are_separate_volumes(get_records, tmp_path):
    enhanced_dataset = build_enhanced_ct(build_dicom_series("venous") + build_dicom_series("arterial"))
    for frame_index, groups in enumerate(enhanced_dataset.PerFrameFunctionalGroupsSequence):
        groups.MultienergyCTCharacteristicsSequence = build_sequence(
            MonoenergeticEnergyEquivalent=70.0 if frame_index < 11 else 40.0
        )
    records = get_records(write_datasets([enhanced_dataset], tmp_path))
    assert [(record["label"], record["codes"]) for record in records] == [
        ("venous", []),
        ("arterial", ["unusual_energy"]),
    ]


def test_projection_is_detected_in_functional_groups(get_records, tmp_path):
    enhanced_dataset = build_enhanced_ct(build_dicom_series())
    enhanced_dataset.SharedFunctionalGroupsSequence[0].CTImageFrameTypeSequence = build_sequence(
        VolumeBasedCalculationTechnique="MAX_IP"
    )
    assert [record["codes"] for record in get_records(write_datasets([enhanced_dataset], tmp_path))] == [["not_ct"]]
