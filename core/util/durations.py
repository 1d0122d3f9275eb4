"""Reads lengths of time as people type them, and refuses those that could mean two things."""

import re

DURATION_FORMS = "30, 90s, 10m, 1h30m, '2 hours' or 00:10:00"
MAX_CHARS = 64
NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = rf"{NUMBER} ?[a-z]+"
_NEXT_SMALLER_UNIT = {"w": "d", "d": "h", "h": "m", "m": "s"}


class Ambiguous(ValueError):
    """The text could mean several things. The message offers a form for each."""

    def __init__(self, text: str, *forms: str) -> None:
        super().__init__(f"'{text}' is ambiguous; write {' or '.join(forms)}")
        self.forms = forms


def _refuse_if_ambiguous(text: str) -> None:
    last_unit = r"([wdhm])(?:(?:eek|ay|our|r|in|inute)s?)?"
    if match := re.fullmatch(rf"(.*[\d.] *{last_unit}) *({NUMBER})", text.lower()):
        raise Ambiguous(text, f"{match[1]}{match[3]}{_NEXT_SMALLER_UNIT[match[2]]}".replace(" ", ""))
    if match := re.fullmatch(r"(\d+):(\d\d)", text):
        raise Ambiguous(text, f"{int(match[1])}h{match[2]}m", f"{int(match[1])}m{match[2]}s")
    if match := re.fullmatch(r"(\d{1,3})-(\d\d?)", text):  # days and hours in Slurm, or a range
        raise Ambiguous(text, f"{match[1]}d{match[2]}h")
    if match := re.fullmatch(r"(\d+),(\d{3}) *([a-z]*)", text.lower()):
        raise Ambiguous(text, f"{match[1]}{match[2]}{match[3]}", f"{match[1]}.{match[2]}{match[3]}")
    if match := re.fullmatch(r"(\d+) *M", text):  # months in systemd
        raise Ambiguous(text, f"{match[1]}m", f"{30 * int(match[1])}d")
    if match := re.fullmatch(r"(\d+) *(?:(mo|months?)|y|yrs?|years?)", text.lower()):
        raise Ambiguous(text, f"{(30 if match[2] else 365) * int(match[1])}d")


def parse_duration(text: str) -> float | None:
    """Returns the seconds, or None if the text is no length of time. A bare number is seconds.

    Raises `Ambiguous` for such as `1h30` and `10:00`.
    """
    text = " ".join(text.split())
    if len(text) > MAX_CHARS or not text.isascii():
        return None
    if re.fullmatch(NUMBER, text):
        return float(text)
    _refuse_if_ambiguous(text)
    words = re.sub(r"^an? ", "1 ", text.lower()).replace(" and ", " ")
    words = re.sub(r"(?<=\d),(?=\d\d?(?!\d))", ".", words)  # a decimal comma
    if slurm := re.fullmatch(r"(\d+)-(\d\d?:\d\d)(:\d\d)?", words):
        words = f"{slurm[1]}d {slurm[2]}{slurm[3] or ':00'}"
    # The library would take a sign or an exponent, and would read 1.2.3s as no time at all.
    if not re.match(NUMBER, words) or re.search(r"\.\d*\.|(?<!\d)\.(?!\d)|\d[e_]", words):
        return None

    import pytimeparse2

    # The library wants the largest unit first, and each only once.
    parts = re.findall(_PART, words) if re.fullmatch(f"(?:{_PART},? ?)+", words) else [words]
    seconds = [one for one in map(pytimeparse2.parse, parts) if isinstance(one, int | float)]
    return float(sum(seconds)) if len(seconds) == len(parts) else None
