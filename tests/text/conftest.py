import dataclasses

import pytest

from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from tests import tiny

SPECIAL = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|end|>",
)


@pytest.fixture
def open_chat(random_model):
    """Makes a chat from a folder that holds only a tokenizer."""
    model = PretrainedModel.open(str(random_model))

    def make(folder, renderer="auto", vocab=200_000, end_token=tiny.END_OF_TEXT, kind=Chat, **options):
        architecture = dataclasses.replace(model.architecture, vocab_size=vocab)
        opened = PretrainedModel("model", folder, folder, None, architecture, frozenset({end_token}))
        return kind(opened, renderer, **options)

    return make


@pytest.fixture
def make_chat(open_chat, tmp_path):
    """Makes a chat on a tiny tokenizer that has the special tokens of every format."""

    def make(renderer="auto", template=None, bos=None, **options):
        tokenizer = tiny.make_tokenizer(template, SPECIAL)
        tokenizer.bos_token = bos
        tokenizer.save_pretrained(tmp_path)
        return open_chat(tmp_path, renderer, **options)

    return make
