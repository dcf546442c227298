import json
from pathlib import Path

import pytest

from gzero_jax.method.task_families import family_of

ROOT = Path(__file__).parents[2]


def read(path):
    return list(map(json.loads, (ROOT / path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("author", "share"),
    [("360M", 0.8), ("135M", 0.7), pytest.param("135M", 0.8, marks=pytest.mark.xfail(strict=True, reason="it is 73%"))],
)
def test_most_real_proposals_get_their_model_labelled_family(author, share):
    """The weights were fixed before these were labelled. Tune them on other proposals."""
    rows = [row for row in read("tests/method/model_labelled_proposals.jsonl") if author in row["by"]]
    fitted = {row["question"] for row in read("tools/family_labeller/model_labelled_examples.jsonl")}
    assert len(rows) >= 200 and fitted.isdisjoint(row["question"] for row in rows)
    right = sum(family_of(row["question"]) == row["family"] for row in rows)
    print(f"{author}: {right} of {len(rows)}")
    assert right >= share * len(rows)


@pytest.mark.parametrize(
    ("question", "family"),
    [
        ("Write a Python function that explains a poem.", "code"),
        ("What is 12 * 7?", "maths"),
        ("Tom has 3 apples and eats one. How many are left?", "maths"),
        ("Please write a story about how to bake.", "writing"),
        ("How can I sleep better?", "advice"),
        ("Explain why people write letters.", "explanation"),
        ("", "other"),
        ("空はなぜ青いのですか", "other"),
    ],
)
def test_plain_cases(question, family):
    assert family_of(question) == family
