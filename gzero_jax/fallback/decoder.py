"""The decoder in float32 NumPy, one sequence at a time, with a KV cache."""

import concurrent.futures
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from gzero_jax.pretrained.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture, module_path
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.tensors import Tensors

_ROWS_AT_ONCE = 1024


@dataclass
class Cache:
    """Keys and values as [layer, KV head, position, feature]. The first `length` positions are filled."""

    keys: np.ndarray
    values: np.ndarray
    length: int = 0


class NumpyDecoder:
    def __init__(self, architecture: Architecture, tensors: Tensors, keep_weights: bool = True) -> None:
        """Without `keep_weights`, each pass reads them anew."""
        shapes = architecture.tensor_shapes()

        def read(name: str) -> np.ndarray:
            """Reads a weight as float32, in blocks on all cores: widening takes longer than a pass through it."""
            weight = np.empty(shapes[name], np.float32)
            blocks = [np.s_[start : start + _ROWS_AT_ONCE] for start in range(0, len(weight), _ROWS_AT_ONCE)]
            with concurrent.futures.ThreadPoolExecutor() as threads:
                list(threads.map(lambda rows: np.copyto(weight[rows], tensors.read(name, (rows,))), blocks))
            return weight

        self.architecture = architecture
        self._read = functools.cache(read) if keep_weights else read
        self._frequencies = np.array(architecture.rope.frequencies, np.float32)

    def new_cache(self, capacity: int) -> Cache:
        shape = (self.architecture.layers, self.architecture.kv_heads, capacity, self.architecture.head_dim)
        return Cache(np.empty(shape, np.float32), np.empty(shape, np.float32))

    def extend(self, cache: Cache, tokens: Sequence[int], adapter: PeftAdapter | None) -> np.ndarray:
        """Appends the tokens to the cache, and returns their final hidden states."""
        x_TD = self._read(f"{EMBEDDING}.weight")[list(tokens)]
        for layer in range(self.architecture.layers):
            normed_TD = self._norm(x_TD, module_path("input_layernorm", layer))
            x_TD = x_TD + self._attention(normed_TD, layer, cache, adapter)
            normed_TD = self._norm(x_TD, module_path("post_attention_layernorm", layer))
            gate_TF, up_TF = (self._project(normed_TD, name, layer, adapter) for name in ("gate_proj", "up_proj"))
            x_TD = x_TD + self._project(gate_TF * special.expit(gate_TF) * up_TF, "down_proj", layer, adapter)
        cache.length += len(tokens)
        return self._norm(x_TD, FINAL_NORM)

    def logprobs(self, hidden_TD: np.ndarray, adapter: PeftAdapter | None) -> np.ndarray:
        return special.log_softmax(self._project(hidden_TD, HEAD, 0, adapter), axis=-1)

    def _attention(self, x_TD: np.ndarray, layer: int, cache: Cache, adapter: PeftAdapter | None) -> np.ndarray:
        count = len(x_TD)
        head_dim = self.architecture.head_dim
        start = cache.length
        end = cache.length + count
        positions_T = np.arange(start, end)
        q_NTH, k_KTH, v_KTH = (
            self._project(x_TD, name, layer, adapter).reshape(count, -1, head_dim).swapaxes(0, 1)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        if self.architecture.qk_norm:
            q_NTH = self._norm(q_NTH, module_path("q_norm", layer))
            k_KTH = self._norm(k_KTH, module_path("k_norm", layer))
        cache.keys[layer, :, start:end] = self._rotate(k_KTH, positions_T)
        cache.values[layer, :, start:end] = v_KTH

        q_KGTH = self._rotate(q_NTH, positions_T).reshape(len(k_KTH), -1, count, head_dim)
        scores_KGTS = q_KGTH @ cache.keys[layer, :, None, :end].swapaxes(-1, -2) * head_dim**-0.5
        weights_KGTS = special.softmax(np.where(np.arange(end) <= positions_T[:, None], scores_KGTS, -np.inf), axis=-1)
        attn_out_KGTH = weights_KGTS @ cache.values[layer, :, None, :end]
        return self._project(attn_out_KGTH.transpose(2, 0, 1, 3).reshape(count, -1), "o_proj", layer, adapter)

    def _project(self, x: np.ndarray, name: str, layer: int, adapter: PeftAdapter | None) -> np.ndarray:
        path = EMBEDDING if name == HEAD and self.architecture.tied_head else module_path(name, layer)
        y = x @ self._read(f"{path}.weight").T
        if name in self.architecture.biased:
            y += self._read(f"{path}.bias")
        if adapter and name in adapter.factors:
            a, b = (factor if name == HEAD else factor[layer] for factor in adapter.factors[name])
            y += adapter.scale * (x @ a.T) @ b.T
        return y

    def _norm(self, x: np.ndarray, path: str) -> np.ndarray:
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + self.architecture.norm_eps) * self._read(f"{path}.weight")

    def _rotate(self, x_NTH: np.ndarray, positions_T: np.ndarray) -> np.ndarray:
        angles = positions_T[:, None].astype(np.float32) * self._frequencies
        real, imaginary = np.split(x_NTH, 2, axis=-1)
        turned = (real + 1j * imaginary) * np.exp(1j * angles) * self.architecture.rope.amplitude
        return np.concatenate([turned.real, turned.imag], axis=-1)
