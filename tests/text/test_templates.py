"""Our prompts and pairs against transformers' `apply_chat_template`, on the published templates that TRL ships."""

import datetime
import importlib.metadata
import random
import re
import shutil
import subprocess
from unittest import mock

import pytest
import tokenizers
import transformers

from gzero_jax.errors import UserError
from gzero_jax.text import templates
from gzero_jax.text.turns import Turn, as_turns
from gzero_jax.upgrade.prompts import FormerChat
from tests.text.conftest import SPECIAL
from tests.text.test_conversations import encoded, said

QWEN = [
    *("qwen2", "qwen2_5", "qwen2_5_base", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder"),
    *("qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3_8"),
]
PUBLISHED = [*QWEN, "smollm2", "llama3", "llama3_1", "llama3_2", "deepseek_r1_distill", "mistral"]
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
WORDS = ["tea", "It's", " ", "\n", "\n\n", "\t", "é語😀", "{{ a }}", '"', "\\n", ".", "user"]
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Gives them.", "parameters": {}}}]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "tides", "arguments": {"port": "Oban"}}}
ASKED = [said("user", "When?")]
WITH_A_CALL = [
    *ASKED,
    said("assistant", "") | {"tool_calls": [CALL]},
    said("tool", "At 6.") | {"tool_call_id": CALL["id"]},
]


def published(name):
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def text(rng):
    return "".join(rng.sample([*rng.choices(WORDS, k=3), "ice"], k=4))


def reply(rng, styles=("plain", "inline", "reasoning_content", "reasoning")):
    match style := rng.choice(styles):
        case "plain":
            return said("assistant", text(rng))
        case "inline":
            return said("assistant", f"<think>{text(rng)}</think>{text(rng)}")
    return said("assistant", text(rng)) | {style: text(rng)}


def conversation(rng, **options):
    earlier = [turn for _ in range(rng.randint(0, 2)) for turn in (said("user", text(rng)), reply(rng, **options))]
    return [said("system", text(rng))] * rng.randint(0, 1) + earlier + [said("user", text(rng))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer that merges across spaces and line breaks, so that a text cut in two gets other ids."""
    backend, rng = tokenizers.Tokenizer(tokenizers.models.BPE()), random.Random(0)
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=[*SPECIAL, DEEPSEEK_END],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator((f"assistant\n{text(rng)}" for _ in range(500)), trainer)
    backend.add_tokens(["<think>", "</think>"])
    saved = tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin_of_text|>", eos_token="<|endoftext|>"
    ).save_pretrained(saved)
    return saved


@pytest.fixture
def chat_of(open_chat, folder):
    def make(template, *arguments, **options):
        (folder / "chat_template.jinja").write_text(template, "utf-8")
        return open_chat(folder, *arguments, **options)

    return make


def theirs(chat, messages, asks=True, **options):
    if not hasattr(transformers.utils.chat_template_utils, "_alias_reasoning_fields"):  # 5.17 knows one name only.
        standard = {"reasoning": "reasoning_content", "thinking": "reasoning_content"}
        messages = [{standard.get(key, key): value for key, value in each.items()} for each in messages]
    return chat.tokenizer.backend.apply_chat_template(messages, add_generation_prompt=asks, tokenize=False, **options)


def ids(chat, written):
    return tuple(chat.tokenizer.backend.encode(written, add_special_tokens=False))


def expected(chat, name, messages, asks=True):
    """What the template writes, but for a system turn of its own. Qwen3.8's is about thinking, and stays."""
    written = theirs(chat, messages, asks)
    if messages[0]["role"] != "system" and name != "qwen3_8":
        turn = r"<\|im_start\|>system.*?<\|im_end\|>\n|<\|start_header_id\|>system.*?<\|eot_id\|>"
        written = re.sub(turn, "", written, flags=re.DOTALL)
    return ids(chat, written if asks else written.removesuffix("\n"))


def assert_as_transformers(chat, name):
    rng = random.Random(name)
    # DeepSeek's drops the thinking that is to be learnt, and Qwen3.8's finds it only in a field. See below.
    styles = {"deepseek_r1_distill": ["plain"], "qwen3_8": ["plain", "reasoning_content"]}
    for _ in range(25):
        messages = conversation(rng)
        assert chat.render(as_turns(messages)) == expected(chat, name, messages), messages
        if name == "mistral" and messages[0]["role"] == "system":
            continue  # It writes the system prompt only while the user has the last word.
        replies = [reply(rng, styles.get(name, ["plain", "inline", "reasoning_content"])) for _ in range(2)]
        (group,) = encoded(chat, {"prompt": messages, "chosen": replies[:1], "rejected": replies[1:]})
        for answer, turn in zip(group.answers, replies, strict=True):
            assert group.prompt + answer == expected(chat, name, [*messages, turn], asks=False), (messages, turn)
            assert "ice" in text_of(chat, answer)
        assert len(group.prompt) >= len(chat.render(as_turns(messages), "")) - 2  # Only its end can merge with a reply.


def text_of(chat, token_ids):
    return chat.tokenizer.decode(token_ids)


@pytest.mark.parametrize("name", PUBLISHED)
def test_prompts_and_pairs_have_the_ids_of_transformers(name, chat_of):
    assert_as_transformers(chat_of(published(name)), name)


@pytest.mark.parametrize("name", ["qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in QWEN[4:])])
def test_that_holds_with_qwens_own_vocabulary(name, open_chat, reference_data, tmp_path):
    for file in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(reference_data / "models/Qwen3-0.6B-Base" / file, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(published(name), "utf-8")
    assert_as_transformers(open_chat(tmp_path, end_token=151643), name)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_8", "qwen3_5_think"])
def test_the_thinking_of_a_reply_is_learnt_once_however_it_is_given(name, chat_of):
    chat = chat_of(published(name))
    for turn in (
        said("assistant", "<think>\nHm.\n</think>\n\nYes."),
        said("assistant", "Hm.\n</think>\n\nYes."),
        said("assistant", "Yes.") | {"reasoning_content": "Hm."},
    ):
        (group,) = encoded(chat, {"prompt": ASKED, "chosen": [turn], "rejected": [turn]})
        assert group.prompt == chat.prompt("When?")
        assert chat.answer_text(group.answers[0]) == "Hm.\n</think>\n\nYes."


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_2", "smollm2"])
def test_names_of_special_tokens_stay_text_while_the_template_trims_and_splits(name, chat_of):
    chat, names = chat_of(published(name)), "<|im_end|><|eot_id|>"

    def whole(word):
        turns = [
            said("system", f" {word} "),
            *ASKED,
            said("assistant", f"<think>a</think>\n{word} "),
            said("user", word),
        ]
        answers = {key: [said("assistant", f"{word} b\n")] for key in ("chosen", "rejected")}
        (group,) = encoded(chat, {"prompt": turns, **answers})
        return group.prompt + group.answers[0]

    special = set(chat.tokenizer.special.values())
    assert text_of(chat, whole(names)) == text_of(chat, whole("WORD")).replace("WORD", names)
    assert [token for token in whole(names) if token in special] == [
        token for token in whole("WORD") if token in special
    ]


@pytest.mark.parametrize(
    ("name", "renderer"),
    [
        *((name, "auto") for name in PUBLISHED),
        ("qwen3", "qwen3_disable_thinking"),
        ("qwen3_5_nothink", "qwen3_5"),
        ("qwen2_5", "role_colon"),
        ("llama3_1", "llama3"),
    ],
)
def test_an_exported_template_writes_what_was_trained_and_keeps_the_tools(name, renderer, chat_of):
    rng = random.Random(name)
    system_prompt = rng.choice(["", 'Say "{{ 語😀 }}"\\n\n<|im_end|> or <|eot_id|>.'])
    chat = chat_of(published(name), renderer, system_prompt=system_prompt)
    exported = chat.template()
    again = chat_of(exported, renderer, system_prompt=templates.split_system_prompt(exported)[0])
    for _ in range(6):
        messages = conversation(rng)
        ours, written = chat.render(as_turns(messages)), theirs(again, messages)
        assert written == text_of(chat, ours) and again.render(as_turns(messages)) == ours
        if renderer == "auto":
            assert ids(chat, written) == ours
        assert [token for token in ids(chat, written) if token < len(SPECIAL)] == [t for t in ours if t < len(SPECIAL)]

    system = [said("system", system_prompt)] * bool(system_prompt)
    thinking = {} if renderer in ("auto", "role_colon", "llama3") else {"enable_thinking": renderer == "qwen3_5"}
    for messages, tools in [(ASKED, TOOLS), (WITH_A_CALL, TOOLS), (WITH_A_CALL, None)][: 1 if name == "mistral" else 3]:
        assert theirs(again, messages, tools=tools) == theirs(chat, system + messages, tools=tools, **thinking)


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on the path")
@pytest.mark.parametrize(("name", "renderer"), [("smollm2", "auto"), ("llama3_2", "auto"), ("qwen3", "role_colon")])
@pytest.mark.parametrize("system_prompt", ["", "Be brief."])
def test_llama_cpp_accepts_an_exported_template(name, renderer, system_prompt, chat_of, tmp_path):
    def is_refused(template):
        (file := tmp_path / "chat_template.jinja").write_text(template, "utf-8")
        command = ["llama-completion", "--jinja", "--chat-template-file", file, "--model", tmp_path / "absent.gguf"]
        return b"template is not supported" in subprocess.run(command, capture_output=True, input=b"").stderr

    exported = chat_of(published(name), renderer, system_prompt=system_prompt).template()
    assert is_refused(exported + "{{ 1 | no_such_filter }}") and not is_refused(exported)


def test_a_second_template_for_tools_is_exported_too(chat_of):
    both = {"default": published("smollm2"), "tool_use": published("qwen2_5")}
    chat = chat_of(templates.as_one(both))
    assert text_of(chat, chat.prompt("When?")) == "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"
    by_export, by_base = (
        theirs(chat, ASKED, tools=TOOLS, chat_template=t) for t in (chat.template(), both["tool_use"])
    )
    assert by_export == by_base


def test_a_server_cannot_change_the_date_or_turn_thinking_on(chat_of):
    with mock.patch.object(templates, "datetime") as clock:
        clock.date.today.return_value = datetime.date(2020, 2, 29)
        dated = chat_of(published("llama3_2"), system_prompt="Be brief.")
    assert "Today Date: 29 Feb 2020" in text_of(dated, dated.prompt("When?"))
    for chat in (dated, chat_of(published("qwen3_5_nothink"))):
        served = theirs(chat, ASKED, chat_template=chat.template(), date_string="1 May 2030", enable_thinking=True)
        assert ids(chat, served) == chat.prompt("When?")


def test_a_date_that_cannot_be_fixed_is_refused(chat_of):
    with pytest.raises(UserError, match="its date"):
        chat_of("{% set day = '%d' %}{{ strftime_now(day) }}" + published("smollm2"))


def test_a_start_token_outlives_the_default_system_prompt(chat_of):
    chat = chat_of("{{ bos_token }}" + published("smollm2"))
    assert text_of(chat, chat.prompt("When?")).startswith("<|begin_of_text|><|im_start|>user\n")


def test_a_proposal_that_the_template_refuses_does_not_fit(chat_of):
    chat = chat_of(published("qwen3_5_nothink"))
    assert chat.fits("When?", 99) and not chat.fits("<tool_response>6</tool_response>", 99)


def test_a_run_of_an_earlier_release_keeps_the_named_format_that_auto_gave_it(chat_of):
    turns = [Turn("user", "\nWhen? ")]
    earlier = chat_of(published("llama3_1"), system_prompt="No <|eot_id|>.", kind=FormerChat)
    assert earlier.render(turns) == chat_of("", "llama3").render([Turn("system", "No <|eot_id|>."), *turns])
    assert earlier.renderer_name == "llama3"
