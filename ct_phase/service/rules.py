"""Routing rules, which select the volumes of a study that are forwarded to a destination."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ct_phase.findings import SkipCode
from ct_phase.phases import STAGES
from ct_phase.records.ordering import best_volumes, find_missing_anatomy, parse_anatomy, require_phase
from ct_phase.records.record import OK, REVIEW, Record
from ct_phase.service.sections import ConfigSection, DestinationField, create_string_validator, wrap_string_in_list

_FIELDS_REQUIRING_PHASE = {"stage", "covers", "volumes", "copy_"}


def _parse_phase_or_review(text: str) -> str:
    return REVIEW if text.strip().lower() == REVIEW else require_phase(text)


def _normalize_stage(text: str) -> str:
    return " ".join(text.lower().replace("-", " ").replace("_", " ").split())


class Rule(ConfigSection):
    """One `[[rule]]` table of the configuration. docs/serving.md describes each key."""

    phase: Annotated[str, create_string_validator(_parse_phase_or_review)]  # "review" matches any status but `ok`
    to: DestinationField
    stage: Annotated[
        tuple[Annotated[str, create_string_validator(_normalize_stage)], ...], BeforeValidator(wrap_string_in_list)
    ] = ()
    covers: Annotated[Sequence[str], BeforeValidator(wrap_string_in_list), AfterValidator(parse_anatomy)] = ()
    volumes: Annotated[Literal["all", "best"], BeforeValidator(lambda value: str(value).lower())] = "all"
    copy_: bool = Field(False, alias="copy")
    only_ct: bool = False

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if self.phase == REVIEW and (keys := sorted(self.model_fields_set & _FIELDS_REQUIRING_PHASE)):
            raise ValueError(
                f"{keys[0].rstrip('_')} requires a contrast phase, and cannot be used with phase = 'review'"
            )
        stages = STAGES.get(self.phase, ())
        if unknown_stages := [stage for stage in self.stage if stage not in stages]:
            choices = f"expected {' or '.join(stages)}" if stages else "that phase has no stages"
            raise ValueError(f"stage {unknown_stages[0]!r} is not a stage of {self.phase}; {choices}")
        return self

    def select_records(self, records: Sequence[Record]) -> list[Record]:
        """Return the `records` that the rule forwards. All `records` must belong to one study."""
        if self.phase == REVIEW:
            unaccepted = [record for record in records if record["status"] != OK]
            return [record for record in unaccepted if not (self.only_ct and SkipCode.NOT_CT in record["codes"])]
        matching = [
            record
            for record in records
            if self._matches_phase(record) and not find_missing_anatomy(record, self.covers)
        ]
        return best_volumes(matching, self.phase) if self.volumes == "best" else matching

    def needs_more_coverage(self, record: Record) -> bool:
        """Return whether `record` matches the rule's phase and stage, but does not cover the anatomy in `covers`."""
        return self._matches_phase(record) and bool(find_missing_anatomy(record, self.covers))

    def _matches_phase(self, record: Record) -> bool:
        has_phase = record["status"] == OK and record["label"] == self.phase
        return has_phase and (not self.stage or record["stage"] in self.stage)
