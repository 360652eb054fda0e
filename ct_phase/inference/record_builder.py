"""Builds a record from a model's prediction and a scan's findings, and determines its status."""

from ct_phase.findings import ErrorCode, Finding, ReviewCode, WarningCode
from ct_phase.inference.prediction import ScanPrediction
from ct_phase.inference.preparation import PreparedScan
from ct_phase.organs import ORGANS_BY_NAME
from ct_phase.records.record import OK, REVIEW, Record
from ct_phase.runtimes.runtime import ModelInfo
from ct_phase.scans.scan import Rejection

_UNKNOWN_ANATOMY = Finding(
    ReviewCode.UNKNOWN_ANATOMY,
    "anatomy that the model does not know: it does not look like a chest, an abdomen or a pelvis",
)


def build_rejection_record(rejection: Rejection, model: ModelInfo) -> Record:
    return _build_record(rejection, model, rejection.status, [rejection.cause])


def build_model_failure_record(scan: PreparedScan, text: str, model: ModelInfo) -> Record:
    """Build the `error` record of a `scan` on which the model failed, with `text` as the reason."""
    return build_rejection_record(
        Rejection(scan.origin, Finding(ErrorCode.MODEL_FAILED, text), scan.extent, scan.findings), model
    )


def build_prediction_record(prediction: ScanPrediction, model: ModelInfo) -> Record:
    """Build the record of `prediction`. Its status is `review` if there is any review reason, otherwise `ok`."""
    scan, scores, phase_check = prediction.scan, prediction.scores, prediction.phase_check
    review_reasons = [finding for finding in scan.findings if isinstance(finding.code, ReviewCode)]
    if prediction.is_non_torso:
        return _build_record(scan, model, REVIEW, [*review_reasons, _UNKNOWN_ANATOMY])

    label, second_label, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    if scores[label] < model.review_threshold:
        text = f"unsure between {label} ({scores[label]:.2f}) and {second_label} ({scores[second_label]:.2f})"
        review_reasons.append(Finding(ReviewCode.UNSURE, text))
    review_reasons += phase_check.review_reasons
    record = _build_record(scan, model, REVIEW if review_reasons else OK, review_reasons)
    record.update(
        label=label, score=scores[label], scores=scores, stage=phase_check.stage, evidence=phase_check.evidence
    )
    if measurements := prediction.measurements:
        record.update(
            organs={organ: measurements.hu.get(organ) for organ in ORGANS_BY_NAME},
            regions=measurements.body_location.regions,
            liver_coverage=measurements.body_location.liver_coverage,
        )
    return record


def _build_record(scan: PreparedScan | Rejection, model: ModelInfo, status: str, reasons: list[Finding]) -> Record:
    warnings = [finding for finding in scan.findings if isinstance(finding.code, WarningCode)]
    result_fields = {
        "model": model.identity,
        "status": status,
        "reason": "; ".join(finding.text for finding in reasons) or None,
        "warnings": [finding.text for finding in warnings],
        "codes": [finding.code.value for finding in (*reasons, *warnings)],
    }
    return Record.from_origin(scan.origin, result_fields | (scan.extent._asdict() if scan.extent else {}))
