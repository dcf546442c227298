import json
import shutil

import pytest
import sentencepiece

from gzero_jax.errors import UserError
from gzero_jax.text.tokenizer import Tokenizer

LLAMA2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
)
BOS, EOS = 1, 2
TEXTS = ["the tide", " the tide", "  two  spaces ", "\nline\n\nbreaks\n", "é 語 🙂", "a <s> b </s> c", "so , it 's", ""]


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """A SentencePiece model with the settings of Llama 2's."""
    path = tmp_path_factory.mktemp("sentencepiece") / "tokenizer.model"
    lines = ["the tide comes in twice a day", "User: why is the sea salty?", "Assistant: the rivers carry salt"]
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines * 10),
            model_writer=file,
            model_type="bpe",
            vocab_size=340,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
        )
    return path


@pytest.fixture(scope="module")
def pieces(vocabulary):
    return sentencepiece.SentencePieceProcessor(str(vocabulary))


@pytest.fixture(params=[True, False], ids=["legacy", "current"])
def llama2(request, open_chat, vocabulary, tmp_path):
    def make(template=None):
        shutil.copy(vocabulary, tmp_path)
        names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        settings = {"add_bos_token": True, "legacy": request.param, "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(names | settings))
        return open_chat(tmp_path, end_token=EOS)

    return make


def test_sentencepiece_answers_round_trip_without_stray_spaces(llama2, pieces):
    chat = llama2()
    for text in TEXTS:
        ids = chat.answer_ids(text)
        assert chat.answer_text(ids) == text
        assert pieces.decode([*pieces.encode("day"), *ids]) == "day" + text
        assert not {pieces.unk_id(), BOS, EOS} & set(ids)


def test_sentencepiece_spells_an_unknown_character_in_bytes(llama2, pieces):
    assert list(map(pieces.id_to_piece, llama2().answer_ids("語</s>"))) == ["<0xE8>", "<0xAA>", "<0x9E>", "</s>"]


def test_sentencepiece_keeps_the_start_of_an_answer_that_is_cut_inside_a_character(llama2):
    chat = llama2()
    assert chat.answer_text(chat.answer_ids("語 the 語")[:-1]).startswith("語 the \ufffd")
    assert set(chat.answer_text(chat.answer_ids("語")[:-1])) == {"\ufffd"}
    assert len(chat.answer_text(chat.answer_ids("語")[:-1])) <= 2


def test_sentencepiece_role_colon_has_the_ids_of_the_library_after_one_bos(llama2, pieces):
    assert llama2().prompt("why the 語?") == (BOS, *pieces.encode("User: why the 語?\n\nAssistant:"))


def test_a_llama2_template_has_the_ids_of_transformers_and_stops_at_eos(llama2):
    chat = llama2(LLAMA2_TEMPLATE)
    theirs = chat.tokenizer.backend.apply_chat_template([{"role": "user", "content": "why the 語?"}])
    assert list(chat.prompt("why the 語?")) == theirs["input_ids"]
    assert chat.prompt("is <s> text?").count(BOS) == 1
    assert chat.stop_rule.token_ids == {EOS}


def test_sentencepiece_stops_at_the_role_colon_text_after_characters_in_bytes(llama2):
    chat = llama2()
    answer = chat.answer_ids(" the 語語語\n\nUser:")
    assert [end for end in range(1, len(answer) + 1) if chat.stop_rule(answer[:end])] == [len(answer)]


@pytest.mark.parametrize(("file", "message"), [("notes.txt", "has no tokenizer"), ("tokenizer.json", "does not load")])
def test_a_missing_or_damaged_tokenizer_is_refused(tmp_path, file, message):
    (tmp_path / file).write_text("{")
    with pytest.raises(UserError, match=message):
        Tokenizer(tmp_path)
