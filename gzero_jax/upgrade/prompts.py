"""The prompts that the runs of earlier releases began with, and go on with."""

from collections.abc import Mapping, Sequence
from typing import Any

from gzero_jax.config import ModelConfig
from gzero_jax.method.proposals import DEFAULT_REQUEST, TASK_KINDS
from gzero_jax.policy import SequenceGroup
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text import templates
from gzero_jax.text.chat import Chat
from gzero_jax.text.formats import closest_name
from gzero_jax.text.turns import Turn, Turns, digest_of_turns

REQUEST_OF_0_4 = (
    Turn("user", f"Invent a task for an AI assistant, and a short hint that would improve its answer. {TASK_KINDS}"),
    *DEFAULT_REQUEST[1:],
)


def request_as_begun(request: Turns, recorded_digest: str | None) -> Turns:
    """The request for a proposal. A run that began with 0.4.0's default keeps that in place of today's."""
    began_earlier = recorded_digest == digest_of_turns(REQUEST_OF_0_4)
    return REQUEST_OF_0_4 if began_earlier and request is DEFAULT_REQUEST else request


def former_chat(
    model: PretrainedModel, config: ModelConfig, began: Mapping[str, Any], has_no_system_prompt: bool
) -> Chat | None:
    """The chat of a run, if its record of the model shows that it `began` in 0.5.0 or before.

    The system prompt that such a run took from an export stands only in that record, and not in its flags.
    """
    if not began or "chat_template" in began:
        return None
    system_prompt = began.get("system_prompt", "") if has_no_system_prompt else config.system_prompt
    return FormerChat(model, config.renderer_name, system_prompt, max_prompt_tokens=config.max_prompt_tokens)


class FormerChat(Chat):
    """Prompts and replies as 0.5.0 wrote them."""

    def as_json(self) -> dict[str, str]:
        return {"system_prompt": self.system_prompt}

    def encode_replies(self, turns: Sequence[Turn], opening: str, written: Sequence[str]) -> SequenceGroup:
        """A reply was always tokenised apart from its prompt."""
        return SequenceGroup(self.render(turns, opening), tuple(map(self.reply_ids, written)))

    def _name_and_template(self, renderer_name: str, template: str) -> tuple[str, str]:
        """`auto` took the closest named format."""
        template = templates.with_todays_date(template)
        if renderer_name == "auto" and template:
            renderer_name = closest_name(self.tokenizer, template) or renderer_name
        return renderer_name, template

    def _escaped(self, turn: Turn) -> Turn:
        """Thinking was always part of a turn's content, and all of a system prompt was plain text."""
        return self._escaped_after("", Turn(*turn))
