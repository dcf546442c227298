"""Which key a judge's endpoint gets, and keeping keys out of all that is shown or stored."""

import ipaddress
import os
import re
import urllib.parse

from gzero_jax.errors import UserError
from gzero_jax.io.progress import say

_JUDGES, _OPENAIS = "G_ZERO_JUDGE_KEY", "OPENAI_API_KEY"
_ALL_VARIABLES = (_JUDGES, _OPENAIS, "HF_TOKEN", "WANDB_API_KEY")
_OPENAI = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?([/?]|$)", re.IGNORECASE)
# As the keys of OpenAI, Anthropic, OpenRouter, Hugging Face, Groq, xAI, NVIDIA, Together and Google begin.
_KEY_SHAPE = re.compile(r"[/?&=](sk-|hf_|gsk_|xai-|nvapi-|tgp_|AIza)[\w-]*[A-Za-z0-9]{16}")
_TELLING_CHARACTERS = 8


def key_variable(url: str) -> str:
    """The environment variable whose key may go to this endpoint. OpenAI gets its own, if that is set."""
    return _OPENAIS if _OPENAI.match(url) and (_value_of(_OPENAIS) or not _value_of(_JUDGES)) else _JUDGES


def key_for(url: str) -> str:
    variable = key_variable(url)
    key = _value_of(variable)
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The judge's key has characters that a key cannot have. Set ${variable} again.")
    return key


def refuse_key_in(url: str) -> None:
    """Refuses a URL with a key in it, since flags are stored with a run and named in its results."""
    text = urllib.parse.unquote(url)
    # A shorter value is a placeholder for a server that wants no key, such as `ollama`, which its URL may well hold.
    keys = (key for key in map(_value_of, _ALL_VARIABLES) if len(key) >= 2 * _TELLING_CHARACTERS)
    if _KEY_SHAPE.search(text) or any(key in text for key in keys):
        raise UserError(f"--judge_url holds a key, and would be stored. Take it out, and keep it in ${_JUDGES}.")


def warn_if_readable(url: str) -> None:
    if key_for(url) and url.startswith("http:") and not is_on_this_machine(url):
        host = urllib.parse.urlsplit(url).hostname
        say(f"Warning: the key goes to {host} over plain http, where others can read it. Use https.")


def is_on_this_machine(url: str) -> bool:
    host = urllib.parse.urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def without_key(text: str, key: str) -> str:
    """The text without each word that holds a part of the key, since a server may echo it cut short or escaped."""
    if len(key) < _TELLING_CHARACTERS:
        return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", text) if key else text
    parts = (re.escape(key[end - _TELLING_CHARACTERS : end]) for end in range(_TELLING_CHARACTERS, len(key) + 1))
    has_a_part = re.compile("|".join(parts)).search
    return re.sub(r"""[^\s"']+""", lambda word: "[key]" if has_a_part(word[0]) else word[0], text.replace(key, "[key]"))


def _value_of(variable: str) -> str:
    return os.environ.get(variable, "").strip()
