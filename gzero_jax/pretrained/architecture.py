"""What `config.json` says about a decoder, and the tensors that follow from it."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gzero_jax.errors import UserError
from gzero_jax.pretrained import families
from gzero_jax.pretrained.rope import Rope
from gzero_jax.pretrained.sizes import Sizes

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
EMBED_TOKENS = "embed_tokens"
ROUTER = "gate"
SHARED_GATE = "shared_expert_gate"
ROUTED = ("experts.gate_up_proj", "experts.down_proj")
"""A layer's routed experts. Each has gate and up as one matrix, with gate on top."""
TABLES = (EMBED_TOKENS, HEAD)
"""The matrices outside the layers. The embedding counts as one that multiplies one-hot tokens."""

# The logical (output, input) axes of each matrix that a new adapter can have. They give its sharding in the engine.
MATRIX_AXES = {
    "q_proj": ("heads", "embed"),
    "k_proj": ("kv", "embed"),
    "v_proj": ("kv", "embed"),
    "o_proj": ("embed", "heads"),
    **dict.fromkeys(DELTA_NET[:-1], ("heads", "embed")),
    "out_proj": ("embed", "heads"),
    "gate_proj": ("mlp", "embed"),
    "up_proj": ("mlp", "embed"),
    "down_proj": ("embed", "mlp"),
    HEAD: ("vocab", "embed"),
}

Shape = tuple[int, ...]


def layer_path(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{name}"


def expert_path(layer: int, expert: int, matrix: str) -> str:
    return layer_path(layer, f"mlp.experts.{expert}.{matrix}")


def is_layer_matrix(tensor: str) -> bool:
    return tensor.endswith(tuple(f".{name}.weight" for name in (*ATTENTION, *DELTA_NET, *MLP)))


class LayerKind(NamedTuple):
    recurrent: bool
    """Whether its token mixer is Gated DeltaNet, and not attention."""
    sparse: bool
    """Whether its MLP is a mixture of experts."""


class DeltaNetShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "DeltaNetShape":
        keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
        shape = cls(*(_count(config, f"linear_{key}") for key in keys))
        if shape.value_heads % shape.key_heads:
            raise UserError("linear_num_value_heads is no multiple of linear_num_key_heads.")
        return shape

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    @property
    def state(self) -> int:
        """The numbers that a layer keeps of a sequence: a matrix for each head, and the convolution's last inputs."""
        return self.value_heads * self.key_dim * self.value_dim + (self.conv_width - 1) * sum(self.qkv_widths)


class ExpertsShape(NamedTuple):
    number: int
    per_token: int
    intermediate_size: int
    renormalised: bool
    """Whether the weights of a token's experts are scaled to add up to 1."""
    has_shared: bool
    """Whether every token also goes through a shared expert, which has the names and the place of a dense MLP."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], has_shared: bool) -> "ExpertsShape":
        shape = cls(
            number=_count(config, "num_local_experts" if "num_local_experts" in config else "num_experts"),
            per_token=_count(config, "num_experts_per_tok"),
            intermediate_size=_count(config, "moe_intermediate_size"),
            renormalised=has_shared or bool(config.get("norm_topk_prob")),
            has_shared=has_shared,
        )
        if shape.per_token > shape.number:
            raise UserError(f"num_experts_per_tok ({shape.per_token}) is more than num_experts ({shape.number}).")
        return shape


@dataclass(frozen=True)
class Architecture:
    layer_kinds: tuple[LayerKind, ...]
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    norm_eps: float
    norm_offset: int
    """What RMSNorm adds to its stored weight."""
    biased: frozenset[str]
    qk_norm: bool
    gated_attention: bool
    """Whether `q_proj` follows each head's query with a gate for that head's output."""
    tied_head: bool
    rope: Rope
    layers_without_rope: frozenset[int]
    delta_net: DeltaNetShape | None
    experts: ExpertsShape | None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        config = families.text_config(config)
        family = families.family_of(config)
        config = {**family.defaults, **config}
        for key in ("num_hidden_layers", "max_position_embeddings"):
            _count(config, key)
        families.refuse_unimplemented_layers(family, config)
        hidden_size, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
        head_dim = config.get("head_dim") or family.head_dim or hidden_size // heads
        kv_heads = config.get("num_key_value_heads") or heads
        if heads % kv_heads:
            raise UserError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads}).")
        has_attention_bias = family.reads_attention_bias and config.get("attention_bias")
        attention_bias = ATTENTION[:3] if family.has_qkv_bias else ATTENTION if has_attention_bias else ()
        mlp_bias = MLP if family.reads_mlp_bias and config.get("mlp_bias") else ()
        kinds = tuple(
            LayerKind(mixer == families.LINEAR_ATTENTION, family.is_sparse(config, layer))
            for layer, mixer in enumerate(families.layer_types(family, config))
        )
        has_experts = any(kind.sparse for kind in kinds)
        return cls(
            layer_kinds=kinds,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            intermediate_size=_count(config, "shared_expert_" * family.has_shared_expert + "intermediate_size"),
            vocab_size=_count(config, "vocab_size"),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            norm_offset=int(family.is_hybrid),
            biased=frozenset((*attention_bias, *mlp_bias)),
            qk_norm=family.qk_norm,
            gated_attention=family.is_hybrid,
            tied_head=config.get("tie_word_embeddings", False),
            rope=Rope.from_config(config, head_dim, may_be_partial=family.is_hybrid),
            layers_without_rope=frozenset(layer for layer in range(len(kinds)) if not family.has_rope(config, layer)),
            delta_net=DeltaNetShape.from_config(config) if any(kind.recurrent for kind in kinds) else None,
            experts=ExpertsShape.from_config(config, family.has_shared_expert) if has_experts else None,
        )

    @property
    def context_length(self) -> int:
        return self.rope.context_length

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def period(self) -> int:
        """The fewest layers after which their kinds repeat."""
        kinds = self.layer_kinds
        return next(count for count in range(1, self.layers + 1) if kinds == kinds[:count] * (self.layers // count))

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer, kind in enumerate(self.layer_kinds) if not kind.recurrent]

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer, kind in enumerate(self.layer_kinds) if kind.recurrent]

    @property
    def sparse_layers(self) -> list[int]:
        return [layer for layer, kind in enumerate(self.layer_kinds) if kind.sparse]

    def matrices_in(self, layer: int) -> tuple[str, ...]:
        """A layer's matrices, without those of its router and its routed experts."""
        kind = self.layer_kinds[layer]
        only_routed = kind.sparse and self.experts and not self.experts.has_shared
        return (DELTA_NET if kind.recurrent else ATTENTION) + (() if only_routed else MLP)

    def layers_below(self, share: float) -> int:
        """The number of layers that come before the last `share` of them."""
        return self.layers - math.ceil(share * self.layers)

    def layers_with(self, matrix: str) -> tuple[int, ...]:
        return self._layers_by_matrix[matrix]

    @functools.cached_property
    def _layers_by_matrix(self) -> dict[str, tuple[int, ...]]:
        layers = range(self.layers)
        found = {name: tuple(layer for layer in layers if name in self.matrices_in(layer)) for name in MATRIX_AXES}
        sparse, has_shared = tuple(self.sparse_layers), self.experts and self.experts.has_shared
        return found | dict.fromkeys((ROUTER, *ROUTED), sparse) | {SHARED_GATE: sparse if has_shared else ()}

    @property
    def matrices(self) -> list[str]:
        """The matrices of this model that a new adapter can have."""
        return [name for name in MATRIX_AXES if name == HEAD or self.layers_with(name)]

    def matrices_for(self, targets: Collection[str]) -> list[str]:
        """Those of them that are named. Attention stands in for the MLP of a model that has only routed experts."""
        if set(targets) == set(MLP) and not self.layers_with(MLP[0]):
            targets = ATTENTION
        return [name for name in self.matrices if name in targets]

    @property
    def other_matrices(self) -> list[str]:
        """The rest, which only an adapter from elsewhere changes."""
        return [EMBED_TOKENS, *filter(self.layers_with, (ROUTER, SHARED_GATE, *ROUTED))]

    def module_path(self, matrix: str, layer: int) -> str:
        if matrix in TABLES:
            return HEAD if matrix == HEAD else EMBEDDING
        if matrix not in MATRIX_AXES:
            return layer_path(layer, f"mlp.{matrix}")
        mlp = "mlp.shared_expert" if self.layer_kinds[layer].sparse else "mlp"
        block = "self_attn" if matrix in ATTENTION else "linear_attn" if matrix in DELTA_NET else mlp
        return layer_path(layer, f"{block}.{matrix}")

    def module_paths(self, matrix: str) -> list[str]:
        """Where a checkpoint has this matrix, in the order in which an adapter stacks its factors."""
        return [self.module_path(matrix, layer) for layer in ((0,) if matrix in TABLES else self.layers_with(matrix))]

    def matrix_shape(self, name: str) -> tuple[int, int]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q_proj": queries * (1 + self.gated_attention), "k_proj": keys, "v_proj": keys, "o_proj": queries}
        widths |= dict.fromkeys(MLP, self.intermediate_size) | dict.fromkeys(TABLES, self.vocab_size)
        if experts := self.experts:
            widths |= {ROUTER: experts.number, SHARED_GATE: 1}
            widths |= zip(ROUTED, (2 * experts.intermediate_size, experts.intermediate_size), strict=True)
        if net := self.delta_net:
            values = net.qkv_widths[-1]
            widths |= zip(
                DELTA_NET, (sum(net.qkv_widths), values, net.value_heads, net.value_heads, values), strict=True
            )
        return self._oriented(name, widths[name])

    def expert_shape(self, name: str) -> tuple[int, int]:
        assert self.experts
        return self._oriented(name, self.experts.intermediate_size)

    @functools.cached_property
    def sizes(self) -> Sizes:
        matrices = (name for layer in range(self.layers) for name in self.matrices_in(layer))
        sizes = Sizes(
            layers=self.layers,
            width=self.hidden_size,
            body=sum(math.prod(self.matrix_shape(name)) for name in matrices),
            head=self.vocab_size * self.hidden_size,
            query_width=self.heads * self.head_dim,
            kv_width=self.kv_heads * self.head_dim,
        )
        if experts := self.experts:
            routed = len(self.sparse_layers) * experts.number * sum(math.prod(self.expert_shape(name)) for name in MLP)
            share = experts.per_token / experts.number
            sizes = sizes._replace(body=sizes.body + routed, experts=routed, routed_share=share)
        if self.delta_net:
            layers = len(self.recurrent_layers)
            sizes = sizes._replace(recurrent_layers=layers, state=layers * self.delta_net.state)
        return sizes

    @functools.cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    def count_parameters(self) -> dict[str, int]:
        """All parameters, and all but those of the experts that a token does not go through."""
        return {"resident": self.parameters, "active": self.parameters - self.sizes.body + self.sizes.active}

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor of the language model, under the names that `pretrained.layout` gives them."""
        shapes = {f"{EMBEDDING}.weight": self.matrix_shape(HEAD), f"{FINAL_NORM}.weight": (self.hidden_size,)}
        if not self.tied_head:
            shapes[f"{HEAD}.weight"] = self.matrix_shape(HEAD)
        for layer, kind in enumerate(self.layer_kinds):
            shapes |= {layer_path(layer, name): shape for name, shape in self.small_tensors(kind).items()}
            shapes |= self._matrices_of(layer)
        return shapes

    def small_tensors(self, kind: LayerKind) -> dict[str, Shape]:
        """The tensors of such a layer that quantisation never changes, but for biases."""
        shapes: dict[str, Shape] = {
            "input_layernorm.weight": (self.hidden_size,),
            "post_attention_layernorm.weight": (self.hidden_size,),
        }
        if kind.recurrent and (net := self.delta_net):
            shapes["linear_attn.conv1d.weight"] = sum(net.qkv_widths), 1, net.conv_width
            shapes["linear_attn.A_log"] = shapes["linear_attn.dt_bias"] = (net.value_heads,)
            shapes["linear_attn.norm.weight"] = (net.value_dim,)
        elif self.qk_norm:
            shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        if kind.sparse and self.experts:
            shapes["mlp.gate.weight"] = self.experts.number, self.hidden_size
            if self.experts.has_shared:
                shapes["mlp.shared_expert_gate.weight"] = 1, self.hidden_size
        return shapes

    def _matrices_of(self, layer: int) -> Iterator[tuple[str, Shape]]:
        for name in self.matrices_in(layer):
            yield f"{self.module_path(name, layer)}.weight", self.matrix_shape(name)
            if name in self.biased:
                yield f"{self.module_path(name, layer)}.bias", self.matrix_shape(name)[:1]
        if self.experts and self.layer_kinds[layer].sparse:
            for expert in range(self.experts.number):
                yield from ((f"{expert_path(layer, expert, name)}.weight", self.expert_shape(name)) for name in MLP)

    def _oriented(self, matrix: str, width: int) -> tuple[int, int]:
        """Every matrix either reads the residual stream or writes to it."""
        writes = matrix.endswith(("o_proj", "out_proj", "down_proj", EMBED_TOKENS))
        return (self.hidden_size, width) if writes else (width, self.hidden_size)


def _count(config: Mapping[str, Any], key: str) -> int:
    if not isinstance(config[key], int) or config[key] < 1:
        raise UserError(f"{key} must be a positive whole number, not {config[key]!r}.")
    return config[key]
