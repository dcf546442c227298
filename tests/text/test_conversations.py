"""Every layout of a conversation reads as that conversation, and is trained as the chat template writes it."""

import json
import random

import numpy as np
import pandas as pd
import pytest

from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.session.data.rows import encode_pairs
from gzero_jax.text.pairs import PAIR_KEYS, read_pair, read_prompt_or_pair
from gzero_jax.text.turns import Turn
from gzero_jax.upgrade.inputs import pairs_as_begun
from tests.commands import cli


def said(role, content):
    return {"role": role, "content": content}


def layouts(system, history, question, chosen, rejected):
    """One pair in each layout that can hold it."""
    earlier = [said(role, text) for both in history for role, text in zip(("user", "assistant"), both, strict=True)]
    dialogue = [*earlier, said("user", question)]
    whole = [said("system", system)] * bool(system) + dialogue
    good, bad = [said("assistant", chosen)], [said("assistant", rejected)]
    plain = {"system": system, "chosen": chosen, "rejected": rejected}
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in whole + good + bad]
    names = {"system": "System", "user": "Human", "assistant": "Assistant"}
    transcript = "".join(f"\n\n{names[turn['role']]}: {turn['content']}" for turn in whole) + "\n\nAssistant:"
    parts = [said(turn["role"], [{"type": "text", "text": turn["content"]}]) for turn in whole]
    yield "TRL", {"prompt": whole, "chosen": good, "rejected": bad}
    yield "TRL, implicit", {"chosen": whole + good, "rejected": whole + bad}
    yield "TRL, plain answers", {"prompt": dialogue, **plain}
    yield (
        "UltraFeedback",
        {"prompt": question, "chosen": whole + good, "rejected": whole + bad, "messages": whole + good},
    )
    yield "Alpaca", {"instruction": question, "input": "", "history": history, **plain}
    yield "ShareGPT", {"conversations": shared[:-2], "chosen": shared[-2], "rejected": shared[-1]}
    yield "OpenAI", {"input": {"messages": parts, "tools": []}, "preferred_output": good, "non_preferred_output": bad}
    yield "transcripts", {"chosen": f"{transcript} {chosen}", "rejected": f"{transcript} {rejected}"}
    yield "transcript as prompt", {"prompt": transcript, "chosen": chosen, "rejected": rejected}
    exchanges = [{"input": asked, "output": answer} for asked, answer in [*history, (question, "Another answer.")]]
    yield "Capybara", {"conversation": exchanges, "chosen": whole + good, "rejected": whole + bad}
    yield (
        "XTuner",
        {"conversation": [{"system": system} | exchanges[0], *exchanges[1:]], "chosen": chosen, "rejected": rejected},
    )
    if not history:
        yield "Orca", {"question": question, **plain}
        yield "Orca, by Argilla", {"input": question, **plain}


def random_pair(rng):
    def text():
        words = ["tea", "It's", '"hot"', "é語😀", "{a}", "[1]", "\\n", "line\nbreak", "Human", "a,b;"]
        return " ".join(rng.choices(words, k=rng.randint(1, 4)))

    return rng.choice(["", text()]), [[text(), text()] for _ in range(rng.randint(0, 2))], text(), text(), text()


def save(row, path):
    match path.suffix:
        case ".jsonl":
            cli.write_rows(path, [row])
        case ".csv":
            pd.DataFrame([row]).to_csv(path)
        case ".tsv":  # As pandas saves what it read from Parquet.
            arrays = {key: np.array(v) if key != "history" and isinstance(v, list) else v for key, v in row.items()}
            pd.DataFrame([arrays]).to_csv(path, sep="\t", index=False)
        case ".parquet":
            pd.DataFrame([row]).to_parquet(path)
    return path


def encoded(chat, *rows):
    rows = [row if isinstance(row, Row) else Row(row, "row") for row in rows]
    return encode_pairs(chat, rows, list(map(read_pair, rows)))


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
TEMPLATES = {
    "ChatML": CHATML.replace("OPENING", ""),
    "opens thinking": CHATML.replace("OPENING", "<think>\n"),
    "spaces around replies": (
        "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} <|end|>"
        "{% else %}[{{ m.role }}] {{ m.content }} [/]{% endif %}{% endfor %}"
    ),
    "Llama 3": (
        "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
        "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n"
        "{% endif %}"
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_pair_in_any_layout_and_file_is_what_the_tokenizers_own_template_writes(name, make_chat, tmp_path):
    chat = make_chat(template=TEMPLATES[name])
    tokenizer = chat.tokenizer.backend
    rng = random.Random(name)
    for _ in range(8):
        rows = dict(layouts(*random_pair(rng)))
        expected = []
        for key in ("chosen", "rejected"):
            text = tokenizer.apply_chat_template(rows["TRL, implicit"][key], tokenize=False).removesuffix("\n")
            expected.append(tokenizer.encode(text, add_special_tokens=False))
        for layout, fields in rows.items():
            path = save(fields, tmp_path / f"pair.{rng.choice(['jsonl', 'csv', 'tsv', 'parquet'])}")
            (row,) = read_rows(path, PAIR_KEYS)
            (group,) = encoded(chat, row)
            assert [[*group.prompt, *answer] for answer in group.answers] == expected, (layout, path.suffix)
            assert read_prompt_or_pair(row) == read_pair(row).prompt


@pytest.mark.parametrize(
    ("field", "read_by_0_5"), [("reasoning_content", "<think>\nHm.\n</think>\n\nSo."), ("thinking", "So.")]
)
def test_a_run_of_0_5_knows_its_pairs_with_reasoning_again(field, read_by_0_5):
    reply = said("assistant", "So.") | {field: "Hm."}
    rows = [Row({"prompt": [*ASKED, reply, *ASKED], "chosen": [reply], "rejected": BAD}, "row")]
    turns = (Turn("user", "Why?"), Turn("assistant", read_by_0_5), Turn("user", "Why?"))
    recorded = digest([(turns, read_by_0_5, "No.")])
    assert "Hm." in pairs_as_begun(rows, None)[0][0].chosen
    (pair,), as_begun = pairs_as_begun(rows, recorded)
    assert pair.chosen == read_by_0_5 and as_begun == recorded


def spelled(chat, group):
    return [chat.tokenizer.decode(ids) for ids in (group.prompt, *group.answers)]


def test_thinking_is_opened_once_and_never_left_open(make_chat):
    chat = make_chat(template=TEMPLATES["opens thinking"])
    thinks = {"prompt": "q", "chosen": "<think>\nHm.\n</think>\nYes.", "rejected": "Er.\n</think>\nNo."}
    both, mixed = (spelled(chat, group) for group in encoded(chat, thinks, thinks | {"rejected": "No."}))
    assert both[0].endswith("assistant\n<think>\n") and mixed[0].endswith("assistant\n")
    assert both[1:] == ["Hm.\n</think>\nYes.<|im_end|>", "Er.\n</think>\nNo.<|im_end|>"]
    assert mixed[1:] == ["<think>\nHm.\n</think>\nYes.<|im_end|>", "No.<|im_end|>"]


def test_plain_text_is_written_with_its_space_and_its_stop(make_chat):
    chat = make_chat("role_colon")
    (group,) = encoded(chat, {"prompt": "q", "chosen": "Yes.", "rejected": " No."})
    assert spelled(chat, group) == ["User: q\n\nAssistant:", " Yes.\n\nUser:", " No.\n\nUser:"]
    assert all(map(chat.stop_rule, group.answers))


def test_an_answer_that_was_cut_off_gets_no_stop(make_chat):
    chat = make_chat("qwen3")
    by_ids = {"prompt": "q", "chosen": "a", "rejected": "b", "chosen_ids": list(chat.answer_ids("a"))}
    assert spelled(chat, *encoded(chat, by_ids))[1:] == ["a", "b<|im_end|>"]
    by_spelling = {"prompt": "q", "chosen": "a<|im_end|>", "rejected": "b"}
    assert spelled(chat, *encoded(chat, by_spelling))[1:] == ["a<|im_end|>", "b"]


def test_a_template_that_drops_the_system_prompt_is_refused(make_chat):
    chat = make_chat(template="{% for m in messages if m.role != 'system' %}{{ m.content }}<|end|>{% endfor %}")
    with pytest.raises(UserError, match="leaves out system prompts"):
        encoded(chat, {"system": "Be brief.", "prompt": "q", "chosen": "a", "rejected": "b"})


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"instruction": "Spell the word", "input": "word"}, "Spell the word\n\nword"),
        ({"question": "Who?", "context": "Ann ran."}, "Who?\n\nAnn ran."),
        ({"prompt": "Sort:\n3 1", "instruction": "Sort:", "input": "3 1"}, "Sort:\n3 1"),
        ({"prompt": "A) x B) y", "choices": ["x", "y"], "system": float("nan")}, "A) x B) y"),
        ({"messages": [said("user", "Hi"), said("assistant", "The reference.")]}, "Hi"),
        ({"prompt": "Human: a\n\nAssistant: b\n\nSum that up."}, "Human: a\n\nAssistant: b\n\nSum that up."),
        ({"prompt": "For sample", "question": "For score", "hint": "h"}, "For sample"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is big.", "id": "x1"}, "The sky is"),
    ],
)
def test_a_prompt_holds_each_of_its_parts_once(fields, prompt):
    assert read_prompt_or_pair(Row(fields, "")) == (Turn("user", prompt),)


ASKED, GOOD, BAD = [said("user", "Why?")], [said("assistant", "So.")], [said("assistant", "No.")]
PLAIN = {"chosen": "It is so.", "rejected": "It is not."}


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ({"chosen": "So.", "rejected": "No."}, "'prompt' is missing"),
        ({"user_request": "Is it so?", **PLAIN}, "If 'user_request' holds it"),
        ({"chosen": ASKED + GOOD, "rejected": BAD}, "only in their last turn"),
        ({"prompt": "Why?", "chosen": GOOD, "rejected": "No."}, "must both be text"),
        ({"prompt": GOOD, "chosen": GOOD, "rejected": BAD}, "a turn of the user's"),
        ({"prompt": [said("tool", "x")], **PLAIN}, "'prompt' must be text, or a list"),
        ({"prompt": [said("user", [{"type": "image_url"}])], **PLAIN}, "'prompt' must be text, or a list"),
        ({"prompt": "How?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "'prompt' and 'chosen' hold different"),
        ({"instruction": "Be short.", "question": "Why?", **PLAIN}, "'instruction' and 'question' hold different"),
        ({"system": "a", "prompt": [said("system", "b"), *ASKED], **PLAIN}, "'system' differs"),
        ({"question": "Which?", "options": {"A": "x"}, **PLAIN}, "'options' looks like a part"),
        ({"input": {"messages": ASKED, "tools": [{"name": "f"}]}, **PLAIN}, "'input' must be .* without tools"),
        ({"prompt": json.dumps(ASKED), **PLAIN}, "'prompt' spells a list of turns"),
        ({"prompt": "Why?", "history": "earlier", **PLAIN}, "'history' must be"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(pair, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        read_pair(Row(pair, "line 1"))


@pytest.mark.parametrize(
    ("name", "model", "renderer"),
    [
        *(
            (name, "toy", "auto")
            for name in ("question_dropped", "system_column", "transcript_pair", "turn_without_stop")
        ),
        ("think_twice", "opens_think", "auto"),
        ("answer_leading_space", "space_before_answer", "auto"),
        ("answer_leading_space", "toy", "role_colon"),
    ],
)
def test_each_known_fault_is_trained_as_its_twin(name, model, renderer, faults, open_chat):
    chat = open_chat(faults / "models" / model, renderer)
    ours, twin = (read_rows(faults / "pairs" / f"{name}{kind}.jsonl", PAIR_KEYS) for kind in ("", ".same_as"))
    assert encoded(chat, *ours) == encoded(chat, *twin)
