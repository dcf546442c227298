"""Numbers as people write them, with their signs, separators, scale words and units."""

import itertools
import re
from fractions import Fraction
from typing import NamedTuple

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
_SMALL_NUMBERS = {word: str(number) for number, word in enumerate(_SMALL.split())}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SPELLINGS = {
    "%": "percent pct",
    "°": "degree deg",
    "$": "dollar usd",
    "€": "euro eur",
    "£": "pound gbp lb",
    "km": "kilometre kilometer",
    "m": "metre meter",
    "cm": "centimetre centimeter",
    "mm": "millimetre millimeter",
    "mi": "mile",
    "ft": "foot feet",
    "in": "inch inche",
    "kg": "kilogram kilo",
    "g": "gram",
    "l": "litre liter",
    "ml": "millilitre milliliter",
    "h": "hour hr",
    "min": "minute",
    "s": "second sec",
    "c": "celsius",
    "f": "fahrenheit",
    "bc": "bce",
    "ad": "ce",
    "/": "per",
    "^2": "square sq",
    "^3": "cubic",
}
_UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in (unit, *spellings.split())}
_SHORT_FORMS = {"mph": "mi / h", "kph": "km / h", "per cent": "%"}
# Where a sentence goes on after the unit.
_AFTER_THE_UNIT = re.compile(
    r"\b(?:in (?=\w)|(?:of|total|altogether|overall|left|remain\w*|each|to|for|at|on|by|from|with|because|since|as|so"
    r"|which|that|is|are|was|were|exactly|long|wide|tall|high|old|away)\b).*"
)
# Words that make the number another, or one of several.
_NO_UNITS = re.compile(
    r"\b(?:pi|squared|cubed|factorial|root|sqrt|sin|cos|tan|log|ln|plus|minus|times \w|or|and|half|halves|thirds?"
    r"|quarters?|(?:four|fif|six|seven|eigh|nin|ten)ths?)\b"
)
_QUALIFIERS = {"bc", "pm"}
"""The units without which a number means something else."""
_DIGITS_THAT_SETTLE_IT = 6

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
NUMBER = re.compile(
    rf"""(?P<sign>(?<![\w)}}\]])[-+]\ ?(?=\S))? (?P<currency>[$€£¥₹]\ ?)? (?P<late_sign>(?<=[$€£¥₹])-)?
    (?: (?:(?P<whole>\d+)\ ?(?=\\frac|(?<=\ )\d+/))?
        (?: \\frac\{{(?P<above>\d+)\}}\{{(?P<below>\d+)\}} | (?P<over>\d+)\ ?/\ ?(?P<under>\d+)(?![.,]?\d) )
      | (?P<digits>{_DIGITS})
        (?: (?:[eE]|\ ?(?:\\times|\\cdot|[×x*])\ ?10\^\{{?) (?P<exponent>[-+]?\d{{1,3}})(?!\d)\}}? )? )""",
    re.VERBOSE,
)
_QUANTITY = re.compile(rf"{NUMBER.pattern} (?P<words>(?:[^\W\d_]|[\ %°/.'$€£-]|\^\{{?[23]\}}?)*)", re.VERBOSE)


class Quantity(NamedTuple):
    value: Fraction
    unit: frozenset[str]
    last_place: Fraction
    """The worth of its last decimal, if it has so many that it may stand for a value that never ends. Else 0."""

    def matches(self, expected: "Quantity") -> bool:
        """Whether the values are equal. A unit may be left out on either side, but two that are given must agree."""
        units = self.unit ^ expected.unit
        if units & _QUALIFIERS or (self.unit and expected.unit and units - {"°"}):
            return False
        if units == {"%"} and self._as_share() == expected._as_share():
            return True
        ends = all(10**50 % each.value.denominator == 0 for each in (self, expected))
        return abs(self.value - expected.value) <= (0 if ends else max(self.last_place, expected.last_place) / 2)

    def _as_share(self) -> Fraction:
        return self.value / 100 if "%" in self.unit else self.value


def read_quantity(text: str) -> Quantity | None:
    """The number that an undressed text is, with its unit. None if the text is anything more."""
    first, _, rest = re.sub(r"^\((.*)\)$", r"\1", text).partition(" ")
    text = f"{_SMALL_NUMBERS.get(first.lower(), first)} {rest}".strip()
    match = _QUANTITY.fullmatch(text) if len(text) < 1000 else None
    if not match or (words := _unit_words(match["words"])) is None:
        return None
    if match["digits"]:
        digits = match["digits"].replace(",", "")
        step = Fraction(10) ** int(match["exponent"] or 0)
        value = Fraction(digits) * step
        is_precise = "." in digits and len(digits.replace(".", "").lstrip("0")) >= _DIGITS_THAT_SETTLE_IT
        last_place = step / 10 ** len(digits.partition(".")[2]) if is_precise else Fraction(0)
    elif denominator := int(match["below"] or match["under"]):
        value = int(match["whole"] or 0) + Fraction(int(match["above"] or match["over"]), denominator)
        last_place = Fraction(0)
    else:
        return None
    scales = list(itertools.takewhile(_SCALES.__contains__, words))
    for word in scales:
        value *= _SCALES[word]
    sign = -1 if "-" in (match["sign"] or "") or match["late_sign"] else 1
    unit = frozenset([*words[len(scales) :], *(match["currency"] or "").split()])
    return Quantity(sign * value, unit, last_place)


def split_unit(text: str) -> tuple[str, Quantity | None]:
    """An expression without the unit that follows it, and one of that unit."""
    match = re.fullmatch(r"(.*[\d})π]|.*\\pi) ([a-zA-Z]{2}.*)", text)
    one = match and read_quantity(f"1 {match[2]}")
    return (match[1], one) if match and one and one.value == 1 else (text, None)


def _unit_words(text: str) -> list[str] | None:
    """The words after a number, each in one spelling. None if they are no unit, as in `2x` or `5 squared`."""
    is_attached = text[:1].isalpha()
    text = re.sub(r"^(?:st|nd|rd|th)\b|[.{}]", "", text.casefold())
    for short, spelled_out in _SHORT_FORMS.items():
        text = text.replace(short, spelled_out)
    text = _AFTER_THE_UNIT.sub("", text)
    if text.startswith("^") or _NO_UNITS.search(text):
        return None
    words = [_UNITS.get(word) or _singular(word) for word in re.findall(r"\^\d|[^\W\d_]+|[%°/$€£]", text)]
    words = [_UNITS.get(word, word) for word in words]
    is_variable = any(len(word) == 1 and word.isascii() and word not in _UNITS for word in words[:1])
    if is_variable or (is_attached and words and words[0] not in {*_UNITS, *_QUALIFIERS, "am"}):
        return None
    return words


def _singular(word: str) -> str:
    return re.sub(r"(?<=\w\w)(?:(?<=[hx])es|ies|y|(?<!s)s)$", "", word)
