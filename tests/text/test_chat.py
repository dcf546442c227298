import json
import shutil

import pytest

from gzero_jax.errors import UserError
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from tests import tiny


@pytest.mark.parametrize(("name", "token"), [("<|im_end|>", tiny.IM_END), ("<|endoftext|>", tiny.END_OF_TEXT)])
def test_a_trailing_stop_name_is_the_stop_token(make_chat, name, token):
    chat = make_chat("qwen3")
    assert chat.answer_ids(f"Well tea.{name}") == (*chat.answer_ids("Well tea."), token)
    assert chat.answer_ids(name) == (token,)
    assert chat.answer_text(chat.answer_ids(f"Well tea.{name}")) == "Well tea."


@pytest.mark.parametrize(
    "text", ["", "Tea.", "a<|im_end|>b", "a<|im_end|>\n", "a<|im_start|>", " so , it 's é 語 🙂\n"]
)
def test_any_other_answer_is_plain_text_and_gains_no_stop(make_chat, text):
    chat = make_chat("qwen3")
    assert not set(chat.answer_ids(text)) & set(chat.tokenizer.special.values())
    assert chat.answer_text(chat.answer_ids(text)) == text


def test_sampled_ids_are_kept_while_they_spell_the_text(make_chat):
    chat = make_chat("qwen3", vocab=tiny.VOCAB)
    by_letter = (*(token for letter in "Well" for token in chat.answer_ids(letter)), tiny.IM_END)
    assert by_letter != chat.answer_ids("Well<|im_end|>")
    assert chat.answer_ids("Well", by_letter) == by_letter
    assert chat.answer_ids("Edited", by_letter) == chat.answer_ids("Edited")
    assert chat.answer_ids("Well", (9999, *by_letter)) == chat.answer_ids("Well")


def test_every_end_token_of_the_config_and_the_generation_config_stops(random_model, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    stop_rule = Chat(PretrainedModel.open(str(folder)), "auto").stop_rule
    assert [token for token in range(tiny.VOCAB) if stop_rule([50, token])] == [tiny.END_OF_TEXT, tiny.IM_END, 7, 9]


def test_role_colon_stops_at_the_token_that_completes_its_stop_text(make_chat):
    chat = make_chat("role_colon")
    answer = chat.answer_ids(" A User: is\nUser: tea.\n\nUser:")
    assert [end for end in range(1, len(answer) + 1) if chat.stop_rule(answer[:end])] == [len(answer)]
    assert chat.answer_text(answer) == " A User: is\nUser: tea."


@pytest.mark.parametrize(("text", "read_as"), [("a\ud83db", "a\ufffdb"), ("\udc00", "\ufffd"), ("\ud83d\ude42", "🙂")])
def test_a_lone_surrogate_is_read_as_the_replacement_character(make_chat, text, read_as):
    chat = make_chat("qwen3")
    assert (chat.prompt(text), chat.answer_ids(text)) == (chat.prompt(read_as), chat.answer_ids(read_as))


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(make_chat):
    with pytest.raises(UserError, match="vocab_size is 100"):
        make_chat("qwen3", vocab=100).prompt("Describe tea?")


@pytest.mark.parametrize(("renderer", "stop"), [("qwen3", "<|im_end|>"), ("role_colon", "\n\nUser:")])
def test_each_character_goes_to_the_token_that_ends_it(make_chat, renderer, stop):
    chat, text = make_chat(renderer), "Well é 語🙂 tea."
    ids = chat.answer_ids(text + stop)
    counts = chat.token_chars(ids)
    assert (len(counts), sum(counts), counts[-1]) == (len(ids), len(text), 0)
    for end in range(1, len(chat.answer_ids(text))):
        assert text[: sum(counts[:end])] == chat.answer_text(ids[:end]).rstrip("\ufffd")
