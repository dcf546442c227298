"""Tiny models, made and saved by transformers, so that they owe nothing to our code."""

import tokenizers
import torch
import transformers

from tests.dialogues import REQUEST, training_data

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB = 400
END_OF_TEXT, IM_START, IM_END = 0, 1, 2
MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_HYBRID = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
    },
}
_OWN_SETTINGS = {
    "mistral": {"sliding_window": None},
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": None},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, **_EXPERTS},
    "qwen3_5": {**_HYBRID, "num_hidden_layers": 6, "full_attention_interval": 3},
    "qwen3_5_moe": {
        **_HYBRID,
        **_EXPERTS,
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "shared_expert_intermediate_size": 32,
    },
}
_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}


def _as_chatml(user, reply):
    return f"<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n{reply}<|im_end|>"


def make_tokenizer(chat_template=CHATML, special=("<|endoftext|>", "<|im_start|>", "<|im_end|>")):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=list(special), initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator((f"user\n{user}\nassistant\n{reply}" for user, reply in training_data(50)), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], chat_template=chat_template
    )


def _make_model(family, **switches):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "eos_token_id": END_OF_TEXT,
        **_OWN_SETTINGS.get(family.removesuffix("_text"), {}),
    }
    torch.manual_seed(0)
    if family in ("qwen3_5", "qwen3_5_moe"):
        tied = switches.get("tie_word_embeddings", False)
        config = transformers.AutoConfig.for_model(
            family, text_config=settings | switches, vision_config=_VISION, tie_word_embeddings=tied
        )
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    config = transformers.AutoConfig.for_model(family, **settings | switches)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def save_model(folder, family, max_shard_size="1GB", **switches):
    """Norms and biases are random too: at their usual 1 and 0, forgetting them would not show."""
    model = _make_model(family, **switches)
    # Six layers at the usual spread magnify rounding until transformers is itself 1e-4 from float64.
    spread = 0.1 if family == "qwen3_5" else 0.15
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_offset = family.startswith("qwen3_5") and "linear_attn" not in name
            parameter.normal_(1 if "norm" in name and not is_offset else 0, spread)
            if name.endswith("A_log"):  # Some heads forget within a token, and some remember for hundreds.
                parameter += torch.linspace(-6, 0, len(parameter))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_talker(folder, family="llama"):
    model, tokenizer = _make_model(family, tie_word_embeddings=True), make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 200)
    for _ in range(2):
        texts = [_as_chatml(*dialogue) for dialogue in training_data(400)]
        for start in range(0, len(texts), 12):
            batch = tokenizer(texts[start : start + 12], padding=True, return_tensors="pt")
            model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "request.txt").write_text(REQUEST)
    return folder


def load_torch(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def matrices_of(model):
    linears = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return sorted({name.rpartition(".")[2] for name in linears if "visual" not in name} - {"shared_expert_gate"})


def with_random_lora(model, **settings):
    """PEFT's LoRA on every matrix, with both factors nonzero."""
    import peft  # It takes seconds, which most tests can do without.

    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": matrices_of(model)} | settings)
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.05)
    return model


def save_random_lora(model_folder, folder):
    with_random_lora(load_torch(model_folder)).save_pretrained(folder, save_embedding_layers=False)
    return folder


def torch_logprobs(model, prompt, answer):
    """log p(answer | prompt), token by token."""
    logits = model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[torch.arange(len(answer)), torch.tensor(answer)]
