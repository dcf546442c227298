"""The letter that a response picks among a question's options."""

import re

_OPTION = re.compile(r"(?:^|(?<=\s))(?:\(([A-J])\)|([A-J])[).:])\s+", re.MULTILINE)
_NAMED = r"(?i:(?:the )?(?:correct |best |right )?(?:option|choice|letter)(?: is)?:? )"
# A letter by itself, in brackets, or before its option's text. The article in "A metal" is none of these.
_PICK = re.compile(
    rf"{_NAMED}?(?:[(\[] ?([A-Ja-j]) ?[)\]]|([A-Ja-j])(?=$|\))"
    r"|([A-J])(?=[.:,](?: |$)| [-—(]| (?:is|because|since|as)\b))"
)
_SECOND_PICK = re.compile(
    r"^\W*(?:or|and|,|/)\W*[A-J]\b(?! [a-z])|\bor \(?[A-J]\b(?! [a-z])|^ is (?:not|wrong|incorrect)"
)
_MENTION = re.compile(rf"\(([A-J])\)|(?:{_NAMED}|\bis )([A-J])\b(?! [a-z])|{_NAMED}([A-J])\b|^([A-J])(?:[).:]|$)", re.M)
_DENIAL = re.compile(r"(?i)\b(?:not|wrong|incorrect)\b|n't")


def options_of(question: str) -> dict[str, str]:
    """Each option's text by its letter. It is empty unless the question lists at least an A and a B."""
    _, *parts = _OPTION.split(question)
    labelled = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    options = {bracketed or bare: text.partition("\n")[0] for bracketed, bare, text in labelled}
    return options if options.keys() >= {"A", "B"} else {}


def picked_letter(answer: str) -> str | None:
    """The letter that an undressed answer begins with, unless it names another too."""
    match = _PICK.match(answer)
    if not match or _SECOND_PICK.search(answer[match.end() :]):
        return None
    return "".join(match.groups("")).upper()


def only_letter(text: str) -> str | None:
    """The letter that a text mentions, if it mentions no other and denies nothing."""
    letters = {"".join(groups) for groups in _MENTION.findall(text)}
    return letters.pop() if len(letters) == 1 and not (_DENIAL.search(text) or _SECOND_PICK.search(text)) else None
