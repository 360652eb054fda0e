"""Phase and stage names, and parsers for their spellings in tables and DICOM series descriptions."""

import re
import unicodedata

PHASES = NON_CONTRAST, ARTERIAL, VENOUS, DELAYED = ("non-contrast", "arterial", "venous", "delayed")
OTHER = "other"  # VinDr's mixed class, which is not the same as delayed
READING_ORDER = (*PHASES, OTHER)

EARLY_ARTERIAL, LATE_ARTERIAL = "early arterial", "late arterial"
PORTAL_VENOUS, NEPHROGRAPHIC = "portal venous", "nephrographic"
EQUILIBRIUM, EXCRETORY = "equilibrium", "excretory"
STAGES = {
    ARTERIAL: (EARLY_ARTERIAL, LATE_ARTERIAL),
    VENOUS: (PORTAL_VENOUS, NEPHROGRAPHIC),
    DELAYED: (EQUILIBRIUM, EXCRETORY),
}

# "Pre" followed by one of these words means before a treatment, not before contrast injection.
_TREATMENT_PATTERN = (
    r"op|operat\w+|proc\w*|treat\w*|therap\w*|tx|surg\w*|biops\w*|bx|ablat\w*|rfa|embol\w*|tace|sirt|y 90|transplant\w*"
    r"|interven\w*|drain\w*|stent\w*|tav[ir]|t?evar|chemo\w*|rt|plan\w*|monitor\w*"
    r"|\w+ectom\w+|tips|sbrt|trait\w+|trat\w+|ciru\w+|chirurg\w+"
)
_CONTRAST_PATTERN = r"iv|km|mdc|pdc|[ck]ontrast\w*|inj\w*"
# Patterns for text without accents. Each tuple is ordered: English; German; French; Spanish, Portuguese and Italian.
_HEADER_PATTERNS = {
    NON_CONTRAST: (
        rf"pre (con|contrast[eo]?)|pre(?!( \w+){{0,2}} ({_TREATMENT_PATTERN})\b)|precontrast[eo]?|plain"
        r"|non ?(con|contrast|enhanced)|unenhanced"
        r"|no (iv )?contrast|(without|wo)(?! (i?mar|semar|bolus)\b)|nc|ncct|nect",
        rf"nativ[e]?|(ohne|vor) ({_CONTRAST_PATTERN})",
        rf"sans ({_CONTRAST_PATTERN}|produit)|non injecte|spc",
        rf"(sin|sem|senza) ({_CONTRAST_PATTERN}|mezzo)|s contraste|simple|basale?(?! (lung|gangli))|dirett[ao]",
    ),
    ARTERIAL: (
        r"art|arterial|corticomedullary",
        r"(frueh|fruh|spaet|spat)?arteriell\w*",
        r"arteriel",
        r"arterios[ao]|corticomedular",
    ),
    VENOUS: (
        r"pv|pvp|portal|portalvenous|portovenous|ven|venous|veno|nephro|nephrographic",
        r"(portal|porto)?venoe?s(e[rn]?)?|nephrogra(ph|f)isch\w*",
        r"portale|veineu(x|se)|nephrographique",
        r"venos[ao]|nefrografic[ao]",
    ),
    DELAYED: (
        r"delay|delayed|delays|equilibrium|equil|eqp?|excretory|late|([2-9]|[1-3]\d) ?mins?",
        r"spae?t(e|phase)?|ausscheidung\w*|urogra(ph|f)isch\w*",
        r"tardi(f|ve)|excretoire|excreteur|equilibre",
        r"tardi[ao]|tardiv[ao]|equilibrio|excretora?|escretori[ao]|escretrice",
    ),
}
# Matches "late" as a qualifier: "late arterial" and "arterial tardia" name the arterial phase, not the delayed phase.
_LATE_QUALIFIER_REGEX = re.compile(
    r"(late|spae?te?)[ _-]+(?=art|port|pv|ven)|(arteri[a-z]+|portale?|venos[ao])[ _-]+tardi[a-z]+"
)
# Together with these words, "pre" and "without" describe a complete protocol or something other than intravenous
# contrast.
_MIXED_PROTOCOL_PATTERN = r"with|w|post|oral|mit|km|avec|con|com"

_TABLE_SPELLINGS = {
    NON_CONTRAST: ("noncontrast", "noncon", "nc", "native", "plain", "unenhanced", "precontrast", "pre"),
    ARTERIAL: ("arterial", "aterial", "art", "latearterial", "earlyarterial"),
    VENOUS: ("venous", "portalvenous", "portal", "pv", "pvp", "nephrographic"),
    DELAYED: ("delayed", "delay", "equilibrium", "excretory"),
    OTHER: ("other", "others"),
}


def parse_header_label(description: str | None) -> str | None:
    """Return the phase that the series `description` names, or None if it names no phase or more than one."""
    text = unicodedata.normalize("NFKD", (description or "").casefold().replace("w/o", " wo "))
    text = _LATE_QUALIFIER_REGEX.sub(r" \2 ", "".join(letter for letter in text if not unicodedata.combining(letter)))
    text = " ".join(re.findall(r"\d+\.\d+|[a-z]+|\d+", text))
    patterns = {phase: rf"(?<![\w.])({'|'.join(alternatives)})\b" for phase, alternatives in _HEADER_PATTERNS.items()}
    matched_phases = [phase for phase, pattern in patterns.items() if re.search(pattern, text)]
    if len(matched_phases) != 1:
        return None
    remaining_text = re.sub(patterns[matched_phases[0]], "", text)
    if matched_phases == [NON_CONTRAST] and re.search(rf"\b({_MIXED_PROTOCOL_PATTERN})\b", remaining_text):
        return None
    return matched_phases[0]


def parse_phase(text: str) -> str | None:
    """Return the phase that the table cell `text` spells, such as `Portal Venous` or VinDr's `Aterial`, or None."""
    letters = re.sub(r"[\W_]", "", text.lower()).removesuffix("phase")
    return next((phase for phase, spellings in _TABLE_SPELLINGS.items() if letters in spellings), None)


def sort_phase_labels(labels: set[str]) -> list[str]:
    """Return `labels` sorted: known phases in hanging order, then all other labels alphabetically."""
    return [phase for phase in READING_ORDER if phase in labels] + sorted(labels - set(READING_ORDER))
