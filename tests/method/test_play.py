import pytest
import torch
import transformers

from gzero_jax.method.play import play
from gzero_jax.method.proposals import Proposal, parse_proposal
from gzero_jax.policy import Role
from tests import tiny


def outcomes(attempts):
    return [
        (a.sample.token_ids, a.challenge and (a.challenge.proposal, a.challenge.a_hard.token_ids, a.challenge.shift))
        for a in attempts
    ]


def challenges(table, count=12):
    found = [attempt.challenge for attempt in play(table, "stage", count, overlap=False) if attempt.challenge]
    assert found
    return found


def test_overlapping_answers_with_proposals_changes_nothing(make_table):
    apart, together = (outcomes(play(make_table(), "stage", 24, overlap=overlap)) for overlap in (False, True))
    assert apart == together
    assert 12 < sum(challenge is not None for _, challenge in apart) < 24


def test_the_seed_and_the_stage_each_change_the_samples(make_table):
    runs = [play(make_table(seed=seed), stage, 4, overlap=True) for seed, stage in [(0, "a"), (1, "a"), (0, "b")]]
    assert len({tuple(outcomes(attempts)) for attempts in runs}) == 3


def test_delta_equals_a_torch_computation_over_the_sampled_ids(make_table, talker):
    model, tokenizer = tiny.load_torch(talker), transformers.AutoTokenizer.from_pretrained(talker)

    @torch.no_grad()
    def mean_logprob(message, answer):
        prompt = tokenizer.encode(f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n")
        return tiny.torch_logprobs(model, prompt, answer).mean().item()

    found = challenges(make_table())
    assert tiny.IM_END in {challenge.a_hard.token_ids[-1] for challenge in found}
    for challenge in found:
        question, hint, answer = challenge.proposal.question, challenge.proposal.hint, challenge.a_hard.token_ids
        unhinted, hinted = mean_logprob(question, answer), mean_logprob(f"{question}\n\nHint: {hint}", answer)
        shift = challenge.shift
        assert (shift.logp_q, shift.logp_qh, shift.delta) == pytest.approx(
            (unhinted, hinted, unhinted - hinted), abs=1e-4
        )


def test_a_proposal_over_the_prompt_limit_is_invalid_and_not_fatal(make_table):
    chat = make_table().chat
    lengths = [len(chat.prompt(challenge.proposal.hinted_question)) for challenge in challenges(make_table())]
    limit = max(lengths) - 1
    kept = challenges(make_table(max_prompt_tokens=limit))
    assert [len(chat.prompt(c.proposal.hinted_question)) for c in kept] == [n for n in lengths if n <= limit]
    assert len(challenges(make_table(max_prompt_tokens=limit + 1))) == len(lengths)


def test_a_batch_without_a_valid_proposal_still_plays(make_table):
    table = make_table(max_prompt_tokens=1)
    attempts = play(table, "stage", 4, overlap=True)
    assert any(parse_proposal(table.chat.answer_text(attempt.sample.token_ids)) for attempt in attempts)
    assert [attempt.challenge for attempt in attempts] == [None] * 4


@pytest.mark.parametrize("with_hint", [False, True])
def test_an_answer_is_capped_to_fit_after_the_hinted_prompt(make_table, with_hint):
    table, proposal = make_table(solver_max_tokens=8192), Proposal("Describe tea?", "Mention owls.")
    hinted = table.chat.prompt("Describe tea?\n\nHint: Mention owls.")
    request = table.ask_solver(proposal, "stage", 0, with_hint=with_hint)
    assert request.prompt == (hinted if with_hint else table.chat.prompt("Describe tea?"))
    assert (request.role, request.max_tokens, request.temperature) == (Role.SOLVER, 2048 - len(hinted), 0.7)
    assert make_table(solver_max_tokens=5).ask_solver(proposal, "stage", 0, with_hint=with_hint).max_tokens == 5


def test_a_proposal_is_sampled_at_temperature_one_and_capped_to_the_context(make_table):
    table = make_table(challenger_max_tokens=8192)
    request = table.ask_proposer("stage", 0)
    assert (request.role, request.max_tokens, request.temperature) == (Role.PROPOSER, 2048 - len(table.request), 1.0)
