"""A model to sample, chat and score with."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack, cast

from gzero_jax.api.calls import PathLike, config_from, from_python, kept_policies
from gzero_jax.api.flags import ModelFlags
from gzero_jax.api.results import Answer
from gzero_jax.commands.sample import answer_rows, requests_for, sampling_limits
from gzero_jax.commands.score import read_triple, score_rows
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.rows import Row
from gzero_jax.policy import Policy, Role, TokenLimits, sample_all
from gzero_jax.session.inference import BASE_ROLE, is_on_an_accelerator, load_policy, raise_limits
from gzero_jax.session.model import open_model_or_run
from gzero_jax.session.processes import start_processes

Prompt = str | Sequence[Mapping[str, str]]


class Model:
    """A model that `load` has opened. Its weights are read at the first call, and stay until other work needs room."""

    def __init__(self, config: Config) -> None:
        self._hosts = Hosts()
        with self._calling("load", config):
            self._source = open_model_or_run(config, self._hosts)

    def sample(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        base: bool = False,
    ) -> list[Answer]:
        """Answers prompts, all in one batch.

        Args:
            prompts: Each is a text, or a list of `{role, content}` turns.
            max_tokens: The most tokens in an answer, by default `solver_max_tokens`.
            temperature: 0 is greedy. By default it is `solver_sample_temperature`.
            seed: The same seed and prompts give the same answers.
            base: Whether the base model answers, without the adapter.

        Returns:
            A row per prompt: `prompt`, `text`, `token_ids`, `logprobs` and `finish_reason`.
        """
        prompts = _listed(prompts, "sample takes a list of prompts")
        if any(isinstance(prompt, Mapping) and "role" in prompt for prompt in prompts):
            raise UserError("sample takes a list of prompts, not one conversation. Put it in a list.")
        flags = {"solver_max_tokens": max_tokens, "solver_sample_temperature": temperature, "seed": seed}
        config = self._source.config.with_flags(**{name: value for name, value in flags.items() if value is not None})
        model = dataclasses.replace(self._source, config=config)
        rows = [Row({"prompt": prompt}, f"prompts[{index}]") for index, prompt in enumerate(prompts)]
        with self._calling("sample", config):
            requests = requests_for(model, rows, BASE_ROLE if base else Role.SOLVER)
            self._hosts.check_same({"their prompts": digest([(each.role, each.prompt) for each in requests])})
            samples = sample_all(self._policy(sampling_limits(model, len(rows))), requests) if rows else []
            return cast(list[Answer], answer_rows(model, rows, samples))

    def chat(
        self,
        conversation: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        base: bool = False,
    ) -> str:
        """Returns the reply to a message, or to a list of `{role, content}` turns. The options are as in `sample`."""
        (row,) = self.sample([conversation], max_tokens=max_tokens, temperature=temperature, seed=seed, base=base)
        return row["text"]

    def score(self, triples: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Returns each `{question, hint, a_hard}` with `logp_q`, `logp_qh` and `delta` added."""
        triples = _listed(triples, "score takes a list of triples")
        rows = [Row(triple, f"triples[{index}]") for index, triple in enumerate(triples)]
        if wrong := next((row for row in rows if not isinstance(row.fields, Mapping)), None):
            raise wrong.error("each must be a dictionary with question, hint and a_hard.")
        with self._calling("score", self._source.config):
            self._hosts.check_same({"their triples": digest(list(map(read_triple, rows)))})
            return score_rows(self._source, rows, self._policy) if rows else []

    @contextlib.contextmanager
    def _calling(self, name: str, config: Config) -> Iterator[None]:
        with from_python(), start_processes(name, config, self._hosts):
            yield

    def _policy(self, limits: TokenLimits) -> Policy:
        """The policy, for these limits and all earlier ones. Its weights are loaded once."""
        if self in kept_policies:
            earlier, policy = kept_policies[self]
            limits |= earlier
            if limits == earlier or raise_limits(policy, self._source, self._hosts, limits):
                kept_policies[self] = limits, policy
                return policy
            del kept_policies[self], policy  # Two copies might not fit.
        for other in [model for model, (_, policy) in kept_policies.items() if is_on_an_accelerator(policy)]:
            del kept_policies[other]
        kept_policies[self] = limits, load_policy(self._source, self._hosts, limits)
        return kept_policies[self][1]


def _listed(items: Iterable[Any], wanted: str) -> list[Any]:
    """Refuses what would be taken apart into its letters, its keys or its columns' names."""
    if isinstance(items, str | bytes) or hasattr(items, "columns") or isinstance(items, Mapping):
        raise UserError(f"{wanted}, not one {type(items).__name__}.")
    return list(items)


def load(model_name: PathLike, *, round: int | None = None, **flags: Unpack[ModelFlags]) -> Model:
    """Opens a model.

    Args:
        model_name: A hub id, a model's folder, or a run's folder for its trained Solver.
        round: The run's round, by default the last.
        **flags: The flags of `gzero sample`, such as `adapter`, `system_prompt` or `dtype`.
    """
    with from_python():
        return Model(config_from({"model_name": model_name, "round": round, **flags}))
