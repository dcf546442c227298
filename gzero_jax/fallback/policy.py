"""`Policy` on the NumPy decoder."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from gzero_jax.fallback.decoder import Cache, NumpyDecoder
from gzero_jax.hardware.machine import Machine
from gzero_jax.io.progress import Progress, TokenKind
from gzero_jax.policy import (
    TOP_TOKENS,
    ChunkSizes,
    Counters,
    LogProbs,
    Request,
    Role,
    Sample,
    Samples,
    SequenceGroup,
    StopRule,
    Tokens,
    TopLogprobs,
    check_finite,
)
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.quantization import as_computed

# Tokens per forward pass. It keeps attention scores and logits small whatever the length.
_CHUNK = 256


class NumpyPolicy:
    chunk_sizes = ChunkSizes(1, 1)
    machine = Machine("cpu with NumPy")
    is_coarse = False

    def __init__(
        self,
        model: PretrainedModel,
        solver: PeftAdapter | None,
        stop_rule: StopRule,
        progress: Progress,
        quantize: str = "none",
    ) -> None:
        self._decoder = NumpyDecoder(model.stored_architecture, as_computed(model.tensors, quantize))
        self._adapters = {Role.PROPOSER: None, Role.SOLVER: solver}
        self._stop_rule = stop_rule
        self._progress = progress

    def counters(self) -> Counters:
        return Counters.now(0.0, self._progress.tokens["sampled"])

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        with self._progress.task("sampling", len(queue) * len(roles)) as task:
            while queue:
                request = queue.popleft()
                yield request, self._sample(request)
                task.advance()

    def score(self, role: Role, groups: Sequence[SequenceGroup], for_delta: bool = False) -> list[tuple[LogProbs, ...]]:
        return [tuple(answer.own for answer in answers) for answers in self.top_logprobs(role, groups)]

    def top_logprobs(self, role: Role, groups: Sequence[SequenceGroup]) -> list[tuple[TopLogprobs, ...]]:
        scores = []
        with self._progress.task("scoring", len(groups)) as task:
            for group in groups:
                cache = self._prefill(role, group.prompt, room=max(map(len, group.answers)))
                scores.append(
                    tuple(self._score(role, cache.branch(), group.prompt, answer) for answer in group.answers)
                )
                task.advance()
        return scores

    def _count(self, kind: TokenKind, tokens: int) -> None:
        self._progress.count(kind, tokens)
        self._progress.end_step()

    def _prefill(self, role: Role, prompt: Tokens, room: int) -> Cache:
        """A cache of all but the prompt's last token, which predicts the answer's first."""
        cache = self._decoder.new_cache(len(prompt) + room)
        for chunk in _chunks(prompt[:-1]):
            self._decoder.extend(cache, chunk, self._adapters[role])
            self._count("prefilled", len(chunk))
        return cache

    def _predict(self, role: Role, cache: Cache, tokens: Tokens) -> np.ndarray:
        adapter = self._adapters[role]
        logprobs = self._decoder.logprobs(self._decoder.extend(cache, tokens, adapter), adapter)
        check_finite(logprobs)
        return logprobs

    def _score(self, role: Role, cache: Cache, prompt: Tokens, answer: Tokens) -> TopLogprobs:
        pieces = []
        for inputs, targets in zip(_chunks(prompt[-1:] + answer[:-1]), _chunks(answer), strict=True):
            logprobs_TV = self._predict(role, cache, inputs)
            ids_TK = np.argpartition(-logprobs_TV, range(TOP_TOKENS))[:, :TOP_TOKENS].astype(np.int32)
            own_T = logprobs_TV[np.arange(len(targets)), list(targets)]
            pieces.append((own_T, ids_TK, np.take_along_axis(logprobs_TV, ids_TK, axis=1)))
            self._count("scored", len(targets))
        return TopLogprobs._make(map(np.concatenate, zip(*pieces, strict=True)))

    def _sample(self, request: Request) -> Sample:
        random = np.random.default_rng(request.key.entropy())
        cache = self._prefill(request.role, request.prompt, request.max_tokens)
        token = request.prompt[-1]
        stopped = False
        tokens: list[int] = []
        logprobs = []
        while not stopped and len(tokens) < request.max_tokens:
            (logprobs_V,) = self._predict(request.role, cache, (token,))
            # The Gumbel-max trick, multiplied through by the temperature so that 0 is greedy.
            token = int(np.argmax(logprobs_V + request.temperature * random.gumbel(size=len(logprobs_V))))
            tokens.append(token)
            logprobs.append(logprobs_V[token])
            stopped = self._stop_rule(tokens)
            self._count("sampled", 1)
            if request.on_tokens:
                request.on_tokens(tokens)
        return Sample(tuple(tokens), np.array(logprobs, np.float32), "stop" if stopped else "length")


def _chunks(tokens: Tokens) -> Iterator[Tokens]:
    return (tokens[start : start + _CHUNK] for start in range(0, len(tokens), _CHUNK))
