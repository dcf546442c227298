"""An estimate of the bytes on one device. It chooses the mesh, and stands in for the compiler where that is absent."""

import functools
import math
from dataclasses import dataclass

import jax.numpy as jnp

from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.engine.mesh.sharding import MeshShape, kv_copies
from gzero_jax.engine.sampling.block_manager import PAGE_SIZE
from gzero_jax.model.lora import factor_axes, factor_shapes
from gzero_jax.pretrained.architecture import MATRIX_AXES, Architecture

_FLOAT32 = 4
# How many float32 arrays of a pack's length are live at once, by their width: the whole model's, and a device's
# share of the MLP's. Fitted to what the TPU compiler reports for Qwen3-8B.
_LIVE_FORWARD = (3, 4)
_LIVE_BACKWARD = (6, 14)
_MASK_BYTES_FORWARD = 5
_MASK_BYTES_BACKWARD = 8


@dataclass(frozen=True)
class MemoryEstimate:
    architecture: Architecture
    hardware: Hardware
    mesh: MeshShape
    dtype: str
    rank: int

    @functools.cached_property
    def weights(self) -> int:
        parameters = sum(map(math.prod, self.architecture.tensor_shapes().values()))
        return parameters * jnp.dtype(self.dtype).itemsize // (self.mesh.fsdp * self.mesh.tensor)

    @functools.cached_property
    def adapter(self) -> int:
        return sum(
            _FLOAT32 * math.prod(shape) // math.prod(map(self.mesh.parts, axes))
            for name in MATRIX_AXES
            for shape, axes in zip(factor_shapes(self.architecture, name, self.rank), factor_axes(name), strict=True)
        )

    @property
    def resident(self) -> int:
        """The bytes that stay all through a run: the weights, two adapters, and Adam's two moments."""
        return self.weights + 4 * self.adapter

    @property
    def heads_per_device(self) -> tuple[int, int, int]:
        """Key-value heads, the query heads of each, and their size."""
        model = self.architecture
        copies = kv_copies(self.architecture.kv_heads, self.mesh.tensor)
        group = math.ceil(model.heads // model.kv_heads / copies)
        return model.kv_heads * copies // self.mesh.tensor, group, model.head_dim

    @property
    def page(self) -> int:
        architecture = self.architecture
        kv_heads, _, head_dim = self.heads_per_device
        width = kv_heads * self.hardware.padded_head_dim(head_dim)
        return (
            2 * PAGE_SIZE * architecture.layers * width * jnp.dtype(self.hardware.attention_dtype(self.dtype)).itemsize
        )

    @property
    def saved_per_token(self) -> float:
        """The bytes that training keeps for each token when it recomputes no projection."""
        widths = sum(map(self.architecture.size, 2 * ("embed", "heads", "kv", "mlp")))
        return _FLOAT32 * self.architecture.layers * widths / self.mesh.tensor

    def forward(self, tokens: int) -> int:
        return self._activations(tokens, _LIVE_FORWARD, _MASK_BYTES_FORWARD)

    def decoding(self, slots: int) -> int:
        return (
            self._activations(slots, _LIVE_FORWARD, 0)
            + 4 * _FLOAT32 * slots * self.architecture.vocab_size // self.mesh.tensor
        )

    def training(self, tokens: int) -> int:
        inputs = _FLOAT32 * tokens * self.architecture.layers * self.architecture.hidden_size // self.mesh.tensor
        return inputs + self._activations(tokens, _LIVE_BACKWARD, _MASK_BYTES_BACKWARD) + 2 * self.adapter

    def _activations(self, tokens: int, live: tuple[int, int], mask_bytes: int) -> int:
        widths = (
            live[0] * self.architecture.hidden_size + live[1] * self.architecture.intermediate_size // self.mesh.tensor
        )
        mask = mask_bytes * tokens**2 if self.hardware.platform != "cpu" else 0
        gathered = 2 * self.weights * self.mesh.fsdp // self.architecture.layers
        return _FLOAT32 * tokens * widths + mask + gathered
