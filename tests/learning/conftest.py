"""A fake Solver that says "Sure" when it has a hint, and after training says so to every other question."""

import collections
import zlib

import pytest

from gzero_jax.policy import Role, Sample
from tests import fake_policy
from tests.commands import cli

PAGES = {
    "owls.md": "# Owls\n\nOwls nest in the old mill by the river. They hunt for voles after the bells have rung.",
    "salt.md": "# Salt\n\nSalt is dried in three pans on the north shore. A sack of it costs nine coins at the gate.",
}
GUIDE = "Say sure before each answer, and keep to plain words that a child would know."
SIZES = (*cli.SIZES[:5], "--max_prompt_tokens=400", "--eval_max_tokens=32", "--watch_prompts=2", "--eval_cache=")


class Learner:
    def __init__(self, chat):
        self.chat, self.hinted_answer = chat, "Sure tea."
        self.prompts, self.batches, self.limits = collections.defaultdict(list), [], {}

    def has_hint(self, prompt):
        text = self.chat.tokenizer.decode(prompt)
        return "text above" in text or GUIDE in text

    def answer(self, policy, request):
        self.prompts[request.key.stage].append(self.chat.tokenizer.decode(request.prompt))
        self.limits[request.key.stage] = request.max_tokens
        if self.has_hint(request.prompt):
            return self.hinted_answer
        has_learned = policy.is_adapted(Role.SOLVER) and zlib.crc32(str(request.prompt).encode()) % 2
        return "Sure tea." if has_learned else "Well ice."


@pytest.fixture
def learner(talker, fake_engine, monkeypatch):
    fake = fake_policy.FakePolicy
    learner = Learner(fake_policy._open_chat(talker))
    sample, logprobs, update, top_logprobs = fake._sample, fake._logprobs, fake.update, fake.top_logprobs

    def its_sample(self, request):
        if request.role is Role.PROPOSER:
            learner.prompts[request.key.stage].append(learner.chat.tokenizer.decode(request.prompt))
            return sample(self, request)
        ids = learner.chat.answer_ids(f"{learner.answer(self, request)}<|im_end|>")
        return Sample(ids, self._logprobs(request.role, request.prompt, ids), "stop")

    def its_logprobs(self, role, prompt, answer):
        values = logprobs(self, role, prompt, answer)
        if not learner.chat.answer_text(answer).startswith("Well"):
            values[0] = -0.1 if learner.has_hint(prompt) else -1 if self.is_adapted(role) else -9
        return values

    def its_top_logprobs(self, role, groups):
        learner.prompts["teacher"] += [learner.chat.tokenizer.decode(group.prompt) for group in groups]
        return top_logprobs(self, role, groups)

    monkeypatch.setattr(fake, "_sample", its_sample)
    monkeypatch.setattr(fake, "_logprobs", its_logprobs)
    monkeypatch.setattr(fake, "top_logprobs", its_top_logprobs)
    monkeypatch.setattr(fake, "update", lambda *given: learner.batches.append(given[2]) or update(*given))
    return learner


@pytest.fixture
def documents(tmp_path):
    (tmp_path / "notes").mkdir()
    for name, text in PAGES.items():
        (tmp_path / "notes" / name).write_text(text)
    return f"--documents={tmp_path / 'notes'}"


@pytest.fixture
def guide(tmp_path):
    (tmp_path / "guide.md").write_text(GUIDE)
    return f"--hint_file={tmp_path / 'guide.md'}"


@pytest.fixture
def own_test(tmp_path):
    """The flags of a test that the hinted answer passes, and the base's fails."""
    rows = [
        {"prompt": f"Where do {('owls nest', 'we dry salt')[n % 2]} on day {n}?", "answer": "tea"} for n in range(20)
    ]
    return f"--eval_tasks={cli.write_rows(tmp_path / 'own.jsonl', rows)}", "--eval_match=contains"


@pytest.fixture
def learn(talker, tmp_path):
    def command(*flags, tag="run", name="learn"):
        return cli.gzero(name, f"--model_name={talker}", *SIZES, *cli.stored_in(tmp_path / tag), *flags)

    return command
