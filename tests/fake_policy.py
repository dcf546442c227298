"""A stand-in for the JAX engine and its checkpoints, for tests of what happens around them.

It compiles nothing. A role's weights are a hash of every update that it has had, and each sample and score is a hash of
the weights and the request. So two runs agree only if they made the same updates, in the same order and Adam state.
As in the engine, an adapter that is still zero is the base model, whichever seed drew it.
"""

import contextlib
import copy
import functools
import json
import random
from unittest import mock

import numpy as np

from gzero_jax.errors import DamagedCheckpoint
from gzero_jax.io.digest import digest
from gzero_jax.io.files import write_json
from gzero_jax.policy import TOP_TOKENS, ChunkSizes, Counters, Role, Sample, TopLogprobs, UpdateResult
from gzero_jax.policy.losses import DistillLoss
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from tests import dialogues

_ZERO = "zero"
_open_chat = functools.cache(lambda folder: Chat(PretrainedModel.open(str(folder)), "auto"))


def _rng(*values):
    return np.random.default_rng(int(digest(values), 16))


def _take(queue, in_background):
    for index, request in enumerate(queue):
        if request.in_background == in_background:
            del queue[index]
            return request


class FakePolicy:
    chunk_sizes = ChunkSizes(samples=4, scored_tokens=200)
    is_coarse = False

    def __init__(self, model, plan, stop_rule, progress, profiler, hosts):
        self.plan, self.machine, self.architecture = plan, plan.machine, model.architecture
        self._chat, self._hosts = _open_chat(model.folder), hosts
        self.weights, self.optimizer = {}, ""
        self._progress = progress
        self._runs = [self]

    def fork(self):
        other = copy.copy(self)
        other.weights = {}
        self._runs.append(other)
        return other

    def is_adapted(self, role):
        return not self.weights.get(role, _ZERO).startswith(_ZERO)

    def model_of(self, role):
        return self.weights[role] if self.is_adapted(role) else _ZERO

    def counters(self):
        return Counters.now(0.0, 0)

    def set_adapter(self, role, factors, scale):
        mark = "" if any(b.any() for _, b in factors.values()) else _ZERO
        self.weights[role.value] = mark + digest([scale, *(a.tobytes() + b.tobytes() for a, b in factors.values())])

    def reset_optimizer(self):
        self.optimizer = ""

    def snapshot(self, role):
        weights = self.weights[role]
        return lambda: self.weights.update({role.value: weights})

    def sample(self, queue, roles):
        """One request of the background ends beside every fourth of the others."""
        while request := _take(queue, in_background=False):
            yield request, self._runs[request.run]._sample(request)
            if request.key.item % 4 == 0 and (request := _take(queue, in_background=True)):
                request.on_end(request, self._runs[request.run]._sample(request))
            self._end_step()

    def _sample(self, request):
        rng = random.Random(digest((self.model_of(request.role), request.digest())))
        text = dialogues.proposal(rng) if request.role is Role.PROPOSER else f"Well {dialogues.words(rng, 2, 9)}."
        whole = self._chat.answer_ids(f"{text}<|im_end|>")
        ids = whole[: request.max_tokens]
        return Sample(ids, self._logprobs(request.role, request.prompt, ids), "stop" if ids == whole else "length")

    def score(self, role, groups, for_delta=False):
        self._end_step()
        return [tuple(self._logprobs(role, group.prompt, answer) for answer in group.answers) for group in groups]

    def top_logprobs(self, role, groups):
        def with_top(answer, own):
            """The answer's own token is the likeliest, and each of the next ids is half as likely."""
            ranks = np.arange(TOP_TOKENS, dtype=np.int32)
            return TopLogprobs(own, np.int32(answer)[:, None] + ranks, np.float32(own[:, None] - np.log(2) * ranks))

        scores = zip(groups, self.score(role, groups), strict=True)
        return [tuple(map(with_top, group.answers, own)) for group, own in scores]

    def update(self, role, examples, loss, step):
        logprobs = self.score(role, [example.group for example in examples])
        seen = [(each.group, [x.tolist() for x in each.ref_logprobs], each.advantage) for each in examples]
        if isinstance(loss, DistillLoss):
            seen += [(each.teacher and each.teacher.as_json(), each.weight) for each in examples]
        self.optimizer = digest((self.optimizer, seen, loss))
        self.weights[role.value] = digest((self.weights[role], self.optimizer, step))
        return UpdateResult(*_rng(self.optimizer).random(2).tolist(), logprobs)

    def _logprobs(self, role, prompt, answer):
        by_the_base = _rng(prompt, answer).uniform(-2, -1, len(answer))
        return np.float32(by_the_base + _rng(self.model_of(role), prompt, answer).normal(0, 0.01, len(answer)))

    def _end_step(self):
        self._progress.end_step()
        self._hosts.stop_if_asked()


class FakeCheckpoints:
    def __init__(self, policy):
        self._policy = policy

    def save(self, folder, position):
        state = {"weights": self._policy.weights, "optimizer": self._policy.optimizer, "position": position}
        write_json(folder / "fake.json", state)

    def damage(self, folder):
        return "" if (folder / "fake.json").exists() else f"The checkpoint {folder} is missing or damaged."

    def restore(self, folder, training=None):
        if damage := self.damage(folder):
            raise DamagedCheckpoint(damage)
        state = json.loads((folder / "fake.json").read_text())
        self._policy.weights = state["weights"]
        if training:
            self._policy.optimizer = state["optimizer"]
        return state["position"]


@contextlib.contextmanager
def faking_the_engine():
    with (
        mock.patch("gzero_jax.engine.start.JaxPolicy", FakePolicy),
        mock.patch("gzero_jax.engine.start.early_programs", return_value=[]),
        mock.patch("gzero_jax.engine.checkpoints.Checkpoints", FakeCheckpoints),
    ):
        yield
