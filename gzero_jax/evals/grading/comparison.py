"""A response against an expected answer, which is a choice, a quantity, an expression or a text."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gzero_jax.evals.grading import choices, expressions
from gzero_jax.evals.grading.extraction import final_maths, last_boxed, last_integer, lines_of, stated_answer
from gzero_jax.evals.grading.quantities import NUMBER, read_quantity, split_unit
from gzero_jax.evals.grading.spelling import undressed

_LONGEST_ANSWER = 2000
_SENTENCE_END = re.compile(r"(?:(?<=\w\w)|(?<=[\d)%]))\. (?=[A-Z])")
_CONCLUSION = re.compile(rf"{_SENTENCE_END.pattern}|,? (?:so|thus|therefore|hence|which),? ")
_EXPLANATION = re.compile(rf"{_CONCLUSION.pattern}|,? (?:because|since|as) | [-—] (?=[a-zA-Z]{{2}})")
_ASIDE = re.compile(r" \((?!or\b)[^()]*\)$")
_LEAD_IN = re.compile(r"\b(?:is|are|was|were|be|equals?|gives?|get|it's)\b:? |: ", re.IGNORECASE)
_ABOUT = re.compile(r"^(?:about|approximately|exactly|therefore|thus|indeed|≈|\\approx),? ?", re.IGNORECASE)
_DOUBT = re.compile(r"\b(?:not|never|no|or|but|neither|nor|either|wrong|incorrect|wait|actually)\b|n't", re.IGNORECASE)
_PART_OF_MORE = re.compile(
    r"""(?: [\d)]\ ?[-+*/^×:] | \^\{? | sqrt[{(]? | √ | \}\{ | \d,(?!\ )  # Before it, the rest of an expression,
    | [<>≤≥] | \b(?:not|than|least|most|between\ .*\ and|or(?:\ \w\ ?=)?)  # or a bound, a denial or an alternative.
    )\ ?$""",
    re.VERBOSE,
)
_CIRCUMSTANCE = re.compile(r"(?<!results)(?<!resulting) (?:for|in|after|over|during|across) (?:the |all )?\d+ [a-z].*")
_VARIABLE = re.compile(r"^([a-zA-Z]) ?= ?")
_YES_OR_NO = re.compile(r"(?i)(yes|no|true|false)(?:$|[,.!:;] )")


class Grade(NamedTuple):
    answer: str | None
    """What the response was taken to answer."""
    correct: bool
    timed_out: bool = False


def grade_aime(response: str, expected: str) -> Grade:
    """AIME's published rule: the last box, or else the last integer."""
    answer = last_boxed(response) or last_integer(response)
    return Grade(None, False) if answer is None else _grade_statement(undressed(answer[:_LONGEST_ANSWER]), expected)


def grade_answer(response: str, expected: str, question: str = "") -> Grade:
    """Grades the answer that a response declares, or else the one that it ends on. `expected` is undressed."""
    stated = stated_answer(response)
    lines = lines_of(response)
    if not lines:
        return Grade(None, False)
    statement = undressed(lines[-1][-_LONGEST_ANSWER:] if stated is None else stated[:_LONGEST_ANSWER])
    options = choices.options_of(question)
    if letter := _expected_letter(expected, options):
        picked = _letter_in(statement, options)
        if stated is None and not picked:
            picked = choices.only_letter("\n".join(undressed(line[:_LONGEST_ANSWER]) for line in lines))
        return Grade(picked or statement, picked == letter)

    if stated is None:
        opening = _SENTENCE_END.split(undressed(lines[0][:_LONGEST_ANSWER]))[0]
        if _as_words(statement) != _as_words(expected):
            statement = _CONCLUSION.split(statement)[-1]
    else:
        opening = statement
    grade = _grade_statement(statement, expected)
    if grade.correct:
        return grade
    if _YES_OR_NO.fullmatch(expected) and (yes_or_no := _YES_OR_NO.match(opening)):
        return _grade_statement(yes_or_no[1], expected)
    # A name is often given first and then enlarged on. A number that comes first is more likely a step.
    is_a_name = not re.search(r"[\d\\]", expected)
    if is_a_name and not _DOUBT.search(response) and (first := _grade_statement(opening, expected)).correct:
        return first
    if (picked := choices.picked_letter(statement)) in options:
        return _grade_statement(undressed(options[picked]), expected)
    if read_quantity(expected) and not any(map(read_quantity, _readings(statement))):
        # An expression that was declared is the whole answer, and no number inside it is.
        is_sentence = stated is None or not expressions.is_expression(statement)
        with_digits = [line for line in (lines if stated is None else [stated]) if re.search(r"\d", line)]
        if is_sentence and with_digits and (last := _last_quantity(undressed(with_digits[-1][-_LONGEST_ANSWER:]))):
            return _grade_statement(last, expected)
    if stated is None and not _DOUBT.search(statement) and (maths := final_maths(lines[-1][-_LONGEST_ANSWER:])):
        return _grade_statement(undressed(maths), expected)
    lacks_a_number = read_quantity(expected) and stated is None and not re.search(r"\d", grade.answer or "")
    return Grade(None, False) if lacks_a_number else grade


def _grade_statement(statement: str, expected: str) -> Grade:
    timed_out = False
    variables = [_VARIABLE.match(text) for text in (statement, expected)]
    if all(variables) and len({each[1] for each in variables if each}) > 1:
        return Grade(_recorded(statement), False)
    for reading in dict.fromkeys(_readings(statement)):
        equal = _are_equal(reading, expected)
        if equal:
            return Grade(_recorded(reading), True)
        timed_out |= equal is None
    number = next(filter(read_quantity, _readings(statement)), None)
    return Grade(_recorded(number or statement) or None, False, timed_out)


def _readings(statement: str) -> Iterator[str]:
    """The statement, and the parts of it that may be the answer without the words around it."""
    yield statement
    clause = _EXPLANATION.split(statement)[0]
    for text in (clause, _ASIDE.sub("", clause)):
        parts = [text]
        if not _DOUBT.search(text):
            subject, *rest = _LEAD_IN.split(text)
            parts += [*rest[-1:], subject] if rest and not re.search(r"[,\d]", "".join(rest)) else rest[-1:]
        for part in parts:
            part = undressed(_ABOUT.sub("", part.strip()))
            yield part
            # The last side of an equation, but not of a list of solutions.
            if "=" in part and not _DOUBT.search(part) and not re.search(r"[<>!]=|=.*(?:[,;]|\band\b).*=", part):
                yield part.rpartition("=")[2].strip()


def _are_equal(answer: str, expected: str) -> bool | None:
    if _as_words(answer) == _as_words(expected):
        return True
    given, wanted = read_quantity(answer), read_quantity(_VARIABLE.sub("", expected))
    if given and wanted:
        return given.matches(wanted)
    if answer.endswith("!") and not expected.endswith("!") and _are_equal(answer.rstrip("!"), expected):
        return True
    (answer, given), (expected, wanted) = split_unit(answer), split_unit(expected)
    if given and wanted and not given.matches(wanted):
        return False
    if expressions.is_expression(answer) and expressions.is_expression(expected):
        return expressions.are_equal(expected, answer)
    return False


def _as_words(text: str) -> str:
    """A text without its letter case, its article, and the spaces that do not part two words."""
    text = re.sub(r"^(?:the|an?) (?=[^\W\d_]{2})", "", text.casefold())
    return re.sub(r" (?=\W)|(?<=\W) ", "", text)


def _expected_letter(expected: str, options: Mapping[str, str]) -> str | None:
    is_a_letter = re.fullmatch(r"\(?[A-J]\)?", expected) or choices.picked_letter(expected) in options
    return choices.picked_letter(expected) if is_a_letter else None


def _letter_in(statement: str, options: Mapping[str, str]) -> str | None:
    """The letter that a statement picks, by name or by its option's text."""
    if re.search(r"[.!] \(?[A-J]\)", statement):  # It goes through the options, and ends on its pick.
        statement = re.split(r"[.!] ", statement)[-1]
    if letter := choices.picked_letter(statement) or choices.only_letter(statement):
        return letter
    readings = set(map(_as_words, _readings(statement)))
    named = [letter for letter, text in options.items() if _as_words(undressed(text)) in readings]
    return named[0] if len(named) == 1 else None


def _last_quantity(line: str) -> str | None:
    """A line's last number with the words after it. None if that number is only a part of something."""
    result = _CIRCUMSTANCE.sub("", line)
    if re.search(r"\d", result) and not re.search(r"[,=]|\b(?:is|are)\b", line[len(result) :]):
        line = result  # In "$64 for 16 glasses", the second number is the question's.
    numbers = [match for match in NUMBER.finditer(line) if not re.search(r"[a-zA-Z]\^\{?$", line[: match.start()])]
    if not numbers or _PART_OF_MORE.search(line[: numbers[-1].start()]):
        return None
    last = numbers[-1]
    return (last[0] + re.split(r"[,;:!?)]|\.(?: |$)| \(| and (?!a )", line[last.end() :])[0]).strip()


def _recorded(answer: str) -> str:
    """An answer as the verdicts file spells it: in lower case, and a whole number by its digits."""
    quantity = read_quantity(answer)
    is_whole = quantity and quantity.value.denominator == 1 and not quantity.unit - {"$", "°"}
    return str(quantity.value) if quantity and is_whole else answer.casefold()
