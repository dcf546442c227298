"""From the same questions to the same number of steps: our distillation, and TRL's `SDFTTrainer`.

Both sample one answer to each question from the teacher, and train the same LoRA matrices by forward KL over its top 20
tokens and its tail, in two passes with four questions to a step. Neither reads the passages. Loading and compilation
are not timed. Each turn is a process of its own.
"""

import argparse
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import gzero_jax
from benchmarks.speed.__main__ import ALLOCATOR
from gzero_jax.config import Config
from gzero_jax.config.learning import needs_delta, with_defaults_for
from gzero_jax.policy import TOP_TOKENS
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.hints import with_passage
from gzero_jax.text.turns import Turn

Rows = Sequence[Mapping[str, Any]]


def ours(config: Config, rows: Rows) -> dict[str, float]:
    from gzero_jax.engine.start import start_policy, starting_adapters
    from gzero_jax.io.hosts import Hosts
    from gzero_jax.io.progress import Progress
    from gzero_jax.method.context import RoundContext
    from gzero_jax.method.material import Material, Source
    from gzero_jax.method.objectives import objective_of
    from gzero_jax.method.pool.build import PoolSettings, build_pairs, build_pool
    from gzero_jax.policy import Role
    from gzero_jax.session.limits import run_limits
    from gzero_jax.session.model import open_model

    model = open_model(config, trains=True)
    plan = model.plan_execution(run_limits(config, model.chat.context_length), Hosts())
    adapters = starting_adapters(config.lora, 0, model.pretrained.architecture)
    policy = start_policy(model.pretrained, plan, model.chat.stop_rule, Progress(is_quiet=True), adapters, [*Role])
    material = Material([Source((), row["question"], row["hint"]) for row in rows])
    context = RoundContext(policy, model.chat, config.rollouts, material, seed=0, round=1)
    # Like TRL, it drops no answer.
    keep_all = dataclasses.replace(config.filter, chosen_min_chars=0, chosen_prompt_prefix_overlap=0)
    settings = PoolSettings(config.pool, keep_all, None, needs_delta(config))

    def seconds() -> float:
        return (now := policy.counters()).seconds - now.compile_seconds

    started = seconds()
    pool = build_pool(context, settings)
    trainer = objective_of(config).trainer(context, build_pairs(context, settings, pool.entries))
    trainer.prepare()
    for index in range(trainer.num_steps):
        trainer.step(index)
    return {"seconds": seconds() - started, "steps": trainer.num_steps}


def trl(config: Config, rows: Rows, batch: int, generation_batch: int) -> dict[str, float]:
    import datasets
    import peft
    from trl.experimental.sdft import SDFTConfig, SDFTTrainer

    examples = [{"prompt": [{"role": "user", "content": r["question"]}], "privileged_context": r["hint"]} for r in rows]
    with tempfile.TemporaryDirectory() as output:
        arguments = SDFTConfig(
            output,
            model_init_kwargs={"dtype": "float32"},
            generate_from_teacher=True,
            teacher_prompt_template=with_passage([Turn("user", "{prompt}")], "{privileged_context}")[0].content,
            num_generations=1,
            generation_batch_size=generation_batch,
            max_completion_length=config.rollouts.solver_max_tokens,
            max_prompt_length=None,
            temperature=config.rollouts.solver_sample_temperature,
            distillation_alpha=0.0,
            distillation_topk=TOP_TOKENS,
            distillation_add_tail=True,
            distillation_is_clip=None,
            learning_rate=config.distill.distill_lr,
            num_train_epochs=1,
            num_iterations=config.distill.distill_num_epochs,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=config.distill.distill_batch_size // batch,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        architecture = PretrainedModel.open(config.model.model_name).architecture
        lora = peft.LoraConfig(
            r=config.lora.lora_rank,
            lora_alpha=int(config.lora.lora_alpha),
            target_modules=list(config.lora.lora_targets),
            layers_to_transform=list(
                range(architecture.layers_below(config.lora.lora_layer_share), architecture.layers)
            ),
        )
        trainer = SDFTTrainer(
            config.model.model_name, arguments, datasets.Dataset.from_list(examples), peft_config=lora
        )
        # We leave out the system turn that the model's template adds by itself, so TRL need not compute it either.
        trainer.processing_class.chat_template = open_chat_template(config)
        started = time.perf_counter()
        steps = trainer.train().global_step
        return {"seconds": time.perf_counter() - started, "steps": steps}


def open_chat_template(config: Config) -> str:
    from gzero_jax.session.model import open_model

    return open_model(config).chat.template()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill.speed", description=__doc__)
    parser.add_argument("run", help="the folder of a run that learned documents, whose questions are taken")
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--trl", nargs="+", default=["4,32"], help="its settings: micro-batch,generation batch")
    parser.add_argument("--turn", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.turn:
        flags = Config(given=frozenset({"dtype"})).with_flags(model_name=given.model_name, documents="its pool")
        config = with_defaults_for("learn", flags.with_flags(dtype="float32", distill_num_epochs=2))
        by_passage = sorted(gzero_jax.Run(given.run).pool(), key=lambda row: row["source_row"])
        rows = by_passage[: given.questions]
        figures = ours(config, rows) if given.turn == "ours" else trl(config, rows, *map(int, given.turn.split(",")))
        print(json.dumps(figures))
        return
    seconds, steps = {}, set()
    for turn in itertools.chain(["ours"], given.trl):
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--turn={turn}"]
        figures = json.loads(subprocess.check_output(command, env=os.environ | ALLOCATOR, text=True).splitlines()[-1])
        seconds[turn] = figures["seconds"]
        steps.add(figures["steps"])
        print(f"{turn if turn == 'ours' else f'TRL {turn}'}: {figures}", flush=True)
    assert len(steps) == 1, "They took different numbers of steps."
    print(f"{min(map(seconds.__getitem__, given.trl)) / seconds['ours']:.2f} times the speed of TRL at its best")


if __name__ == "__main__":
    main()
