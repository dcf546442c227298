"""The turn of transformers, PEFT and TRL."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import peft
import torch
import transformers

from benchmarks.speed.workloads import TEMPERATURE, Workload
from gzero_jax.config import Config, DpoConfig
from gzero_jax.method.objectives.dpo import count_steps
from gzero_jax.policy import SequenceGroup, Tokens

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Figures = dict[str, float]


@functools.cache
def load(work: Workload, dtype: str) -> Any:
    if work.model.random_weights:
        with torch.device(DEVICE):
            config = transformers.AutoConfig.from_pretrained(work.model_name)
            return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(work.model_name, dtype=dtype).to(DEVICE).eval()


def lora_config(work: Workload, with_head: bool = True) -> peft.LoraConfig:
    lora: Any = Config().lora  # PEFT declares alpha an integer, and takes any number.
    matrices = [name for name in work.model.architecture.matrices if with_head or name != "lm_head"]
    return peft.LoraConfig(r=lora.lora_rank, lora_alpha=lora.lora_alpha, target_modules=matrices)


def timed(action: Callable[[], object]) -> Figures:
    started = time.perf_counter()
    action()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return {"seconds": time.perf_counter() - started}


def sorted_batches(sizes: Sequence[int], batch: int) -> Iterator[list[int]]:
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    return (order[start : start + batch] for start in range(0, len(order), batch))


def left_padded(sequences: Sequence[Tokens]) -> dict[str, torch.Tensor]:
    width = max(map(len, sequences))
    ids = torch.tensor([[0] * (width - len(tokens)) + list(tokens) for tokens in sequences], device=DEVICE)
    mask = torch.tensor([[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in sequences], device=DEVICE)
    return {"input_ids": ids, "attention_mask": mask}


def generate(
    model: Any, prompts: Sequence[Tokens], limits: Sequence[int], temperature: float, stops: list[int], batch: int
) -> list[Tokens]:
    """`generate` on batches sorted by prompt length, which is all that can be known beforehand."""
    answers: list[Tokens] = [()] * len(prompts)
    for indices in sorted_batches(list(map(len, prompts)), batch):
        inputs = left_padded([prompts[index] for index in indices])
        output = model.generate(
            **inputs,
            max_new_tokens=max(limits[index] for index in indices),
            do_sample=True,
            temperature=temperature,
            top_k=0,
            eos_token_id=stops or -1,
            pad_token_id=0,
        )
        for index, tokens in zip(indices, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            end = next((n + 1 for n, token in enumerate(tokens) if token in stops), len(tokens))
            answers[index] = tuple(tokens[: min(end, limits[index])])
    return answers


def answer_logprobs(model: Any, groups: Sequence[SequenceGroup]) -> list[torch.Tensor]:
    """One batch of single answers. Left padding puts them last, so that only their logits are computed."""
    answers = [group.answers[0] for group in groups]
    inputs = left_padded([group.prompt + group.answers[0][:-1] for group in groups])
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    logits = model(**inputs, position_ids=positions, logits_to_keep=max(map(len, answers)), use_cache=False).logits
    return [
        -torch.nn.functional.cross_entropy(row[-len(a) :].float(), torch.tensor(a, device=DEVICE), reduction="none")
        for row, a in zip(logits, answers, strict=True)
    ]


@torch.no_grad()
def mean_logprobs(model: Any, groups: Sequence[SequenceGroup], batch: int) -> list[float]:
    means = [0.0] * len(groups)
    for indices in sorted_batches([len(each.prompt) + len(each.answers[0]) for each in groups], batch):
        for index, logprobs in zip(indices, answer_logprobs(model, [groups[i] for i in indices]), strict=True):
            means[index] = logprobs.mean().item()
    return means


def train_with_dpo(model: Any, pairs: Sequence[SequenceGroup], config: DpoConfig, batch: int) -> None:
    """The active adapter of a PEFT model, against its base, with `batch` pairs in a forward pass."""
    trained = [p for p in model.parameters() if p.requires_grad]
    steps = count_steps(len(pairs), config)
    optimizer = torch.optim.Adam(trained, config.dpo_lr, betas=(0.9, 0.95))
    for step in range(steps):
        own = pairs[step * config.dpo_batch_size :][: config.dpo_batch_size]
        for indices in sorted_batches([len(pair.prompt) + max(map(len, pair.answers)) for pair in own], batch):
            halves = [SequenceGroup(own[index].prompt, (answer,)) for index in indices for answer in own[index].answers]
            with model.disable_adapter():
                reference = torch.tensor(mean_logprobs(model, halves, len(halves)), device=DEVICE)
            gains = torch.stack([logprobs.mean() for logprobs in answer_logprobs(model, halves)]) - reference
            margins = config.dpo_beta * (gains[::2] - gains[1::2])
            (-torch.nn.functional.logsigmoid(margins).sum() / len(own)).backward()
        optimizer.param_groups[0]["lr"] = config.dpo_lr * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()


def multiply(_: Workload, dtype: str) -> Figures:
    matrix = torch.ones(1024, 1024, dtype=getattr(torch, dtype), device=DEVICE)
    return min((timed(lambda: matrix @ matrix) for _ in range(5)), key=lambda figures: figures["seconds"])


def sample(work: Workload, dtype: str, batch: int, batch_tokens: int = 0) -> Figures:
    """With `batch_tokens`, transformers' continuous batching, which refuses models with DeltaNet."""
    model = load(work, dtype)
    prompts, limits = zip(*work.prompts(), strict=True)
    if not batch_tokens or work.model.architecture.delta_net:
        return timed(lambda: generate(model, prompts, limits, TEMPERATURE, [], batch))

    generation = transformers.GenerationConfig(do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        block_size=32, num_blocks=16 * batch, max_batch_tokens=batch_tokens, max_requests_per_batch=batch
    )
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def serve() -> None:
            for prompt, limit in zip(prompts, limits, strict=True):
                manager.add_request(list(prompt), max_new_tokens=limit)
            generated = sum(len(manager.get_result(timeout=3600).generated_tokens) for _ in prompts)
            assert generated == sum(limits), f"{generated} tokens instead of {sum(limits)}"

        return timed(serve)


def score(work: Workload, dtype: str, batch: int) -> Figures:
    model = load(work, dtype)
    triples = work.triples()
    return timed(lambda: mean_logprobs(model, triples, batch))


def peft_dpo(work: Workload, dtype: str, batch: int) -> Figures:
    """For where TRL is absent."""
    model = peft.get_peft_model(load(work, dtype), lora_config(work))
    pairs = work.pairs()
    try:
        return timed(lambda: train_with_dpo(model, pairs, Config().dpo, batch))
    finally:
        model.unload()  # PEFT changes the base in place, and the next turn may get the same one.


def dpo(work: Workload, dtype: str, batch: int, checkpointing: bool) -> Figures:
    import datasets
    import trl

    class OnTokenIds(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: object) -> Any:
            return dataset

    config = Config().dpo
    rows = [{"prompt_ids": p.prompt, "chosen_ids": p.answers[0], "rejected_ids": p.answers[1]} for p in work.pairs()]
    with tempfile.TemporaryDirectory() as output:
        arguments = trl.DPOConfig(
            output,
            loss_type=["sigmoid_norm"],
            beta=config.dpo_beta,
            learning_rate=config.dpo_lr,
            num_train_epochs=1,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=config.dpo_batch_size // batch,
            gradient_checkpointing=checkpointing,
            bf16=dtype == "bfloat16",
            use_cpu=DEVICE == "cpu",
            max_length=None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = OnTokenIds(
            load(work, dtype),
            args=arguments,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=work.chat.tokenizer.backend,
            peft_config=lora_config(work, with_head=False),  # TRL refuses it, and so does less work than we do.
        )
        return timed(trainer.train)
