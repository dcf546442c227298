"""An export's model card, with the call by which each program computes the model that was evaluated."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from gzero_jax import __version__
from gzero_jax.evals.summary import describe_evaluation
from gzero_jax.pretrained.architecture import HEAD, TABLES
from gzero_jax.runs.collapse import collapses_in
from gzero_jax.runs.describe import describe_control
from gzero_jax.runs.folder import RunFolder
from gzero_jax.session.model import ModelSource

_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` takes."""
CACHE_IN_FLOAT32 = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"
"""llama.cpp's default cache has 16 bits, whose rounding is not far below a small update."""
_MERGE_IT = "Export it with `--merge`, and follow that card."


def model_card(source: ModelSource, run: RunFolder, number: int, merged: bool, rounding: str) -> str:
    """`rounding` says what merging cost, if it is merged."""
    model, chat, control = source.pretrained, source.chat, run.control()
    front = [
        f"library_name: {'transformers' if merged else 'peft'}",
        f"tags: [g-zero, {run.recorded_config().rounds.objective}]",
    ]
    front += [f"base_model: {model.name}"] if model.commit else []
    paragraphs = [
        "---\n" + "\n".join(front) + "\n---",
        f"# The Solver after round {number} of {'a control for ' * bool(control)}G-Zero",
        f"This is {'the model' if merged else 'a LoRA adapter for the model'} below, trained with "
        f"[G-Zero](https://arxiv.org/abs/2605.09959) in gzero-jax {__version__}. The base model's licence applies.",
        _as_block(f"{_base(source)}\nrevision {model.revision}"),
        "The tokenizer's chat template is the format that it was trained in.",
    ]
    if chat.system_prompt:
        paragraphs[-1] += " It adds this system prompt to a conversation that has none:"
        paragraphs.append(_as_block(chat.system_prompt))
    if rounding:
        paragraphs.append(rounding)
    if control:
        paragraphs.append(describe_control(control))
    if collapse := collapses_in(run).get(number):
        paragraphs.append(f"This round collapsed: {collapse}.")
    if (quantize := run.recorded_config().engine.quantize) != "none":
        held = "which this model holds" if merged else "which only gzero-jax and an export with `--merge` have"
        paragraphs.append(f"It was trained on the base's matrices as `--quantize={quantize}` rounds them, {held}.")
    paragraphs += ["## Use", "Run these calls in this folder."]
    if not (merged or model.commit):
        paragraphs[-1] += " They name the base model's folder by a stand-in, under `path/to`."
    if chat.stop_text:
        paragraphs[-1] += f' A request to a server needs `"stop": {json.dumps([chat.stop_text])}`.'
    paragraphs += _calls_for_a_model(source) if merged else _calls_for_an_adapter(source, quantize)
    summary = run.evaluation_summary(number)
    paragraphs += [
        "## Evaluation",
        _as_block(describe_evaluation(summary)) if summary else "It has not been evaluated.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _calls_for_a_model(source: ModelSource) -> Iterator[str]:
    yield "Each keeps the weights in float32, because 16 bits would round a small update away."
    yield from ("### gzero-jax", _as_block("gzero chat --model_name=. --dtype=float32"))
    yield from (
        "### transformers",
        _in_python(source, ['model = AutoModelForCausalLM.from_pretrained(".", dtype=torch.float32)']),
    )
    yield "### llama.cpp"
    yield _as_block(
        "python llama.cpp/convert_hf_to_gguf.py . --outtype f32 --outfile model.gguf\n"
        f"llama-server --model model.gguf --jinja {CACHE_IN_FLOAT32}"
    )
    yield from ("### vLLM", _as_block("vllm serve . --dtype float32 --served-model-name trained"))


def _calls_for_an_adapter(source: ModelSource, quantize: str) -> Iterator[str]:
    model, adapter, base = source.pretrained, source.adapter, shlex.quote(_base(source))
    assert adapter
    yield from ("### gzero-jax", _as_block(f"gzero chat --model_name={base} --adapter=."))
    if quantize != "none":
        yield from ("### transformers, llama.cpp and vLLM", _MERGE_IT)
        return
    unties = model.stored_architecture.tied_head and not adapter.factors.keys().isdisjoint(TABLES)
    # Servers are not known to apply a tensor that has two names, or one for an embedding, a router or experts.
    is_usual = not model.has_vision_tower and adapter.factors.keys() <= set(model.architecture.matrices)
    revision = f", revision={model.commit!r}" if model.commit else ""
    loading = [f"base = AutoModelForCausalLM.from_pretrained({_base(source)!r}{revision}, dtype=torch.float32)"]
    if unties:
        loading += [
            "base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())  # Not the embedding's any more.",
            "base.config.tie_word_embeddings = False",
        ]
    loading += ['model = PeftModel.from_pretrained(base, ".")']
    yield from ("### transformers and PEFT", _in_python(source, loading, "from peft import PeftModel"))
    yield "To merge it, go on as below. The base has to be in float32, because 16 bits would round a small update away."
    yield _as_block("model = model.merge_and_unload()")

    yield "### llama.cpp"
    if unties or not is_usual:
        yield "It takes no adapter for a tied head. " * unties + _MERGE_IT
    else:
        folder = "base" if model.commit else base
        yield _as_block(
            (f"hf download {base} --revision {model.commit} --local-dir base\n" if model.commit else "")
            + f"python llama.cpp/convert_hf_to_gguf.py {folder} --outtype f32 --outfile base.gguf\n"
            f"python llama.cpp/convert_lora_to_gguf.py . --base {folder} --outtype f32 --outfile adapter.gguf\n"
            "llama-server --model base.gguf --lora adapter.gguf --jinja --chat-template-file chat_template.jinja "
            + CACHE_IN_FLOAT32
        )

    yield "### vLLM"
    rank = next((rank for rank in _VLLM_RANKS if rank >= adapter.rank), None)
    if rank is None or not is_usual:
        yield _MERGE_IT
        return
    options = [f"--revision {model.commit}"] if model.commit else []
    options += ["--enable-lora --lora-modules trained=.", f"--max-lora-rank {rank}"]
    options += ["--enable-lora-embedding-modules"] if HEAD in adapter.factors else []
    yield _as_block(f"vllm serve {base} {' '.join(options)} --chat-template chat_template.jinja --generation-config .")
    yield "Ask for the model `trained`. The server has the base model too, under its own name."


def _in_python(source: ModelSource, loading: Sequence[str], *imports: str) -> str:
    stops = f"eos_token_id={sorted(source.chat.stop_rule.token_ids)}"
    stops += f", stop_strings={[source.chat.stop_text]!r}, tokenizer=tokenizer" if source.chat.stop_text else ""
    lines = [
        "import torch",
        *imports,
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        'tokenizer = AutoTokenizer.from_pretrained(".")',
        *loading,
        'messages = [{"role": "user", "content": "Hello!"}]',
        "prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)",
        'inputs = tokenizer(prompt, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt")',
        f"output = model.generate(**inputs, max_new_tokens=256, {stops})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return _as_block("\n".join(lines))


def _base(source: ModelSource) -> str:
    """The base model's name. A card is made to be shared, so it has no path of the user's."""
    model = source.pretrained
    return model.name if model.commit else f"path/to/{Path(model.name).name}"


def _as_block(text: str) -> str:
    """A text as an indented block, so that no name in it is read as Markdown or HTML."""
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())
