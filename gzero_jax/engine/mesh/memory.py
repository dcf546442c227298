"""An estimate of the bytes on one device. It chooses the mesh, and stands in for the compiler where that is absent."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.engine.mesh.sharding import MeshShape, kv_copies
from gzero_jax.model.attention.gpu import kv_heads_at_once
from gzero_jax.model.attention.tpu import queries_at_once
from gzero_jax.model.lora import factor_axes, factor_shapes
from gzero_jax.model.projections import projections
from gzero_jax.policy import TOP_TOKENS
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.scheduling.block_manager import PAGE_SIZE
from gzero_jax.scheduling.config import state_rows

_FLOAT32 = 4
# As booleans, and as the bias in bfloat16 that they become.
_CUDNN_MASK_BYTES = 3
# For cuBLAS and cuDNN.
_GPU_WORKSPACE = 256 * 2**20
# A CPU keeps int8 weights in 16 bits if they then take at most this share of its memory.
_WIDENED_SHARE = 0.25


class _Live(NamedTuple):
    """How many float32 arrays a pass has at once, by their width."""

    hidden: int
    """The model's, and that of a device's share of the queries."""
    mlp: int
    logits: int
    delta_net: int
    """That of its values. These bound what XLA reports on a CPU for Qwen3.5-9B."""
    experts: int
    """The model's, for all tokens that a device's experts see."""
    pairs: int = 0
    """An expert's input and output, for each pair of a token and an expert, where a kernel takes all at once."""
    splash_mask_bytes: int = 0


# Forward and backward. Fitted to what each compiler reports: the TPU's for Qwen3-8B, and CUDA's in `make test-cuda`.
_LIVE = _Live(3, 4, 4, 12, 3, splash_mask_bytes=5), _Live(6, 14, 4, 40, 8, splash_mask_bytes=8)
_LIVE_ON_A_GPU = _Live(2, 3, 2, 12, 3, pairs=1), _Live(4, 4, 4, 40, 8, pairs=2)


@dataclass(frozen=True)
class MemoryEstimate:
    """Methods with a `tensor` argument describe a sequence that this many devices share."""

    architecture: Architecture
    hardware: Hardware
    mesh: MeshShape
    dtype: str
    rank: int
    quantized: bool = False
    runs: int = 1
    distills: bool = False

    @functools.cached_property
    def weights(self) -> int:
        model, devices = self.architecture, self.mesh.fsdp * self.mesh.tensor
        body, experts = model.sizes.body, model.sizes.experts
        others = (body - experts) * self.matrix_itemsize + (model.parameters - body) * self._itemsize
        are_split = model.experts and model.experts.number % devices == 0
        return others // devices + experts * self.matrix_itemsize // (devices if are_split else 1)

    @property
    def tied_head(self) -> int:
        """The bytes that a compiler counts twice, because one array is passed as the embedding and as the head."""
        model = self.architecture
        return model.tied_head * self._itemsize * model.sizes.head // (self.mesh.fsdp * self.mesh.tensor)

    @property
    def matrix_itemsize(self) -> int:
        if not self.quantized:
            return self._itemsize
        # int8 values are exact in bfloat16, which a CPU multiplies or widens faster.
        is_one_cpu = self.hardware.platform == "cpu" and math.prod(self.mesh) == 1
        return 2 if is_one_cpu and 2 * self.architecture.parameters <= _WIDENED_SHARE * self.hardware.memory else 1

    @functools.cached_property
    def adapter(self) -> int:
        return sum(
            _FLOAT32 * math.prod(shape) // math.prod(map(self.mesh.parts, axes))
            for name in self.architecture.matrices
            for shape, axes in zip(factor_shapes(self.architecture, name, self.rank), factor_axes(name), strict=True)
        )

    @property
    def stacked_adapter(self) -> int:
        """One adapter as sampling and scoring take it."""
        return self._itemsize * self._stacked_size(self.mesh.fsdp, self.mesh.tensor)

    @property
    def resident(self) -> int:
        """The bytes that always stay: the weights, and for each run two adapters and Adam's two moments."""
        return self.weights + self.runs * 4 * self.adapter

    @property
    def sampling_stack(self) -> int:
        return self.runs * 2 * self.stacked_adapter

    @property
    def adapter_parameters(self) -> int:
        """The numbers in one stacked adapter, over all devices of a copy."""
        return self._stacked_size(1, 1)

    @property
    def heads_per_device(self) -> tuple[int, int, int]:
        """Key-value heads, the query heads of each, and their size."""
        model = self.architecture
        copies = kv_copies(self.architecture.kv_heads, self.mesh.tensor)
        group = math.ceil(model.heads // model.kv_heads / copies)
        return model.kv_heads * copies // self.mesh.tensor, group, model.head_dim

    @property
    def page(self) -> int:
        kv_heads, _, head_dim = self.heads_per_device
        width = kv_heads * self.hardware.padded_head_dim(head_dim)
        return 2 * PAGE_SIZE * self.architecture.sizes.attention_layers * width * self._itemsize

    def states(self, slots: int) -> int:
        """The recurrent states for so many decode slots."""
        return state_rows(slots) * self.architecture.sizes.state_bytes // self._key_head_parts(self.mesh.tensor)

    def prefill(self, tokens: int) -> int:
        return self._layer(tokens, tokens, self.mesh.tensor)

    def decoding(self, slots: int) -> int:
        working = self._layer(slots, slots, self.mesh.tensor) + self._logits(slots)
        if net := self.architecture.delta_net:
            updates = self.architecture.sizes.recurrent_layers * 2 * sum(net.qkv_widths)
            own_slots = slots // self.mesh.fsdp  # Each has a gathered copy of one layer's state.
            working += _FLOAT32 * own_slots * (updates + net.state) // self._key_head_parts(self.mesh.tensor)
        return working

    def scoring(self, tokens: int, tensor: int) -> int:
        layer = self._layer(tokens, self.hardware.mlp_chunk(tokens), tensor)
        return max(layer, self._head(tokens, tensor))

    def training(self, tokens: int, tensor: int, saves_projections: bool) -> int:
        model = self.architecture
        chunk = tokens if saves_projections else self.hardware.mlp_chunk(tokens)
        inputs = self._saved_itemsize * tokens * model.layers * model.hidden_size // tensor
        saved = inputs + saves_projections * self.projections(tokens, tensor)
        stack_and_its_gradient = 2 * _FLOAT32 * self._stacked_size(1, tensor)
        layer = self._layer(tokens, chunk, tensor, backward=True)
        return saved + stack_and_its_gradient + max(layer, self._head(tokens, tensor, backward=True))

    def projections(self, tokens: int, tensor: int) -> int:
        """What training keeps when it recomputes nothing: the outputs of attention and of all matrices but down."""
        model = self.architecture
        counts = {name: len(model.layers_with(name)) for name in model.matrices}
        widths = sum(count * model.matrix_shape(name)[0] for name, count in counts.items() if name != "down_proj")
        widths += model.sizes.attention_layers * model.sizes.query_width
        # LoRA's inner products, and the logarithm of each head's softmax sum.
        small = self.rank * sum(counts.values()) + model.heads * model.sizes.attention_layers
        return tokens * (self._saved_itemsize * widths // tensor + _FLOAT32 * small)

    def _key_head_parts(self, tensor: int) -> int:
        net = self.architecture.delta_net
        return tensor if net and net.key_heads % tensor == 0 else 1

    @property
    def _itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    @property
    def _saved_itemsize(self) -> int:
        return jnp.dtype(self.hardware.attention_dtype(self.dtype)).itemsize

    def _stacked_size(self, fsdp: int, tensor: int) -> int:
        """The numbers in one adapter once its factors are fused, which makes `b` block-diagonal."""
        total = 0
        for projection in projections(self.architecture, tensor).values():
            sides = zip(projection.axes, projection.shape, strict=True)
            width = sum(size // (fsdp if axis == "embed" else tensor) for axis, size in sides)
            total += len(projection.layers) * self.rank * len(projection.matrices) * width
        return total

    def _live(self, backward: bool) -> _Live:
        return (_LIVE_ON_A_GPU if self.hardware.platform == "gpu" else _LIVE)[backward]

    def _layer(self, tokens: int, mlp_tokens: int, tensor: int, backward: bool = False) -> int:
        model, live = self.architecture, self._live(backward)
        whole_rows = live.hidden * tokens * (model.hidden_size + model.sizes.query_width // tensor)
        mlp = live.mlp * mlp_tokens * model.intermediate_size // tensor if "up_proj" in model.matrices else 0
        if model.experts:
            seen = mlp_tokens * self.mesh.fsdp * self.mesh.tensor // tensor
            pair = model.hidden_size + 2 * model.expert_shape("up_proj")[0]
            mlp += seen * (live.experts * model.hidden_size + live.pairs * model.experts.per_token * pair)
        if net := model.delta_net:
            unfolded = tokens + min(tokens, self.hardware.shortest_pack) // 2
            whole_rows += live.delta_net * unfolded * net.qkv_widths[-1] // self._key_head_parts(tensor)
        others = self._mask(tokens, tensor, backward) + self._copied_weights(tensor)
        return _FLOAT32 * (whole_rows + mlp) + others + _GPU_WORKSPACE * (self.hardware.platform == "gpu")

    def _copied_weights(self, tensor: int) -> int:
        """The weights of this period of layers and of the next. A GPU reads them in place, if they are all there."""
        model = self.architecture
        is_gathered = self.mesh.fsdp * self.mesh.tensor > tensor
        if self.hardware.platform == "gpu" and not (is_gathered or self.quantized or self._widens):
            return 0
        a_period = (model.sizes.body - model.sizes.experts) * model.period // model.layers
        return 2 * self._itemsize * a_period // tensor

    @property
    def _widens(self) -> bool:
        """Whether a GPU without bfloat16 has to make a float32 copy of each matrix that it multiplies by."""
        return self.hardware.platform == "gpu" and self.dtype == "bfloat16" and not self.hardware.native_bfloat16

    def _mask(self, tokens: int, tensor: int, backward: bool) -> int:
        """The attention mask, where a kernel takes it as a matrix; and its gradient, where one is made."""
        model, hardware = self.architecture, self.hardware
        if hardware.platform == "tpu":
            return self._live(backward).splash_mask_bytes * tokens * queries_at_once(tokens, hardware.attention_block)
        if hardware.platform == "cpu" or self.dtype != "bfloat16" or self._widens:
            return 0
        group = model.heads // model.kv_heads
        heads = group * kv_heads_at_once(tokens, math.ceil(model.kv_heads / tensor), group)
        return tokens**2 * (_CUDNN_MASK_BYTES + backward * self._itemsize * heads)

    def _head(self, tokens: int, tensor: int, backward: bool = False) -> int:
        """The head is always split over the tensor axis, so a device may see several devices' sequences."""
        sequences = self.mesh.tensor // tensor
        hidden = self._live(False).hidden * _FLOAT32 * tokens * self.architecture.hidden_size // tensor
        gathered = self._itemsize * self.architecture.sizes.head // self.mesh.tensor if self.mesh.fsdp > 1 else 0
        chunk = sequences * min(tokens, self.hardware.head_chunk)
        top = self._top_tokens(tokens * sequences, chunk) if self.distills else 0
        return hidden + gathered + self._logits(chunk, backward) + top

    def _top_tokens(self, tokens: int, chunk: int) -> int:
        """Their ids and log-probabilities, which every device gets for all packs, and one more copy of the logits."""
        of_all_packs = 2 * TOP_TOKENS * tokens * self.mesh.data * self.mesh.fsdp
        return _FLOAT32 * (of_all_packs + chunk * self.architecture.vocab_size // self.mesh.tensor)

    def _logits(self, tokens: int, backward: bool = False) -> int:
        logits = self._live(backward).logits * tokens * self.architecture.vocab_size
        return _FLOAT32 * (logits + self._widens * self.architecture.sizes.head) // self.mesh.tensor
