import pytest

from ct_phase.phases import header_label

HEADER_WORDS = {
    "non-contrast": ["PRE LIVER", "Abd w/o", "plain", "Native 5mm", "NON-CONTRAST", "pre_contrast"],
    "arterial": ["ART 1.25", "Late Arterial", "3 PHASE arterial"],
    "venous": ["PV", "Portal Venous 70s", "nephrographic"],
    "delayed": ["DELAY", "3 min", "equilibrium", "late"],
    None: [
        "3 PHASE",
        "AP",
        "Recon 2: LIVER 3 PHASE (AP)",
        "ART/PV",
        "W/WO",
        "pre and post",
        "HEART",
        "PRE OP",
        "1.5 min",
        "",
        None,
    ],
}


@pytest.mark.parametrize(("text", "phase"), [(text, phase) for phase, texts in HEADER_WORDS.items() for text in texts])
def test_header_words(text, phase):
    assert header_label(text) == phase
