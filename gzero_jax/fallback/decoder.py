"""The decoder in float32 NumPy, one sequence at a time, with a cache."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from gzero_jax.pretrained.architecture import (
    DELTA_NET,
    EMBED_TOKENS,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    MLP,
    ROUTED,
    ROUTER,
    SHARED_GATE,
    Architecture,
    expert_path,
    layer_path,
)
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.tensors import Tensors

_ROWS_AT_ONCE = 1024


@dataclass
class Cache:
    """Each dictionary is keyed by layer."""

    keys: dict[int, np.ndarray]
    values: dict[int, np.ndarray]
    """Both as [KV head, position, feature]. The first `length` positions are filled."""
    states: dict[int, tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict)
    """DeltaNet's matrices, and the last inputs of its convolution. They are replaced, and never written to."""
    length: int = 0

    def branch(self) -> "Cache":
        """A cache that goes on from here and leaves this one as it is. It is good until the next branch is extended."""
        return dataclasses.replace(self, states=dict(self.states))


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
        model = self.architecture
        shape = model.kv_heads, capacity, model.head_dim
        keys, values = ({layer: np.empty(shape, np.float32) for layer in model.attention_layers} for _ in range(2))
        return Cache(keys, values)

    def extend(self, cache: Cache, tokens: Sequence[int], adapter: PeftAdapter | None) -> np.ndarray:
        """Appends the tokens to the cache, and returns their final hidden states."""
        x_TD = self._read(f"{EMBEDDING}.weight")[list(tokens)]
        if adapter and EMBED_TOKENS in adapter.factors:
            a_RV, b_DR = adapter.factors[EMBED_TOKENS]
            x_TD += adapter.scale * a_RV.T[list(tokens)] @ b_DR.T
        for layer, kind in enumerate(self.architecture.layer_kinds):
            mixer = self._delta_net if kind.recurrent else self._attention
            x_TD = x_TD + mixer(self._norm(x_TD, layer_path(layer, "input_layernorm")), layer, cache, adapter)
            mlp = self._experts if kind.sparse else self._mlp
            x_TD = x_TD + mlp(self._norm(x_TD, layer_path(layer, "post_attention_layernorm")), layer, adapter)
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
        gate_NTH: np.ndarray | int = 1
        if self.architecture.gated_attention:
            q_NTH, gate_NTH = q_NTH[::2], special.expit(q_NTH[1::2])
        if self.architecture.qk_norm:
            q_NTH = self._norm(q_NTH, layer_path(layer, "self_attn.q_norm"))
            k_KTH = self._norm(k_KTH, layer_path(layer, "self_attn.k_norm"))
        if layer not in self.architecture.layers_without_rope:
            q_NTH, k_KTH = self._rotate(q_NTH, positions_T), self._rotate(k_KTH, positions_T)
        cache.keys[layer][:, start:end] = k_KTH
        cache.values[layer][:, start:end] = v_KTH

        q_KGTH = q_NTH.reshape(len(k_KTH), -1, count, head_dim)
        scores_KGTS = q_KGTH @ cache.keys[layer][:, None, :end].swapaxes(-1, -2) * head_dim**-0.5
        weights_KGTS = special.softmax(np.where(np.arange(end) <= positions_T[:, None], scores_KGTS, -np.inf), axis=-1)
        attn_out_NTH = (weights_KGTS @ cache.values[layer][:, None, :end]).reshape(q_NTH.shape) * gate_NTH
        return self._project(attn_out_NTH.swapaxes(0, 1).reshape(count, -1), "o_proj", layer, adapter)

    def _delta_net(self, x_TD: np.ndarray, layer: int, cache: Cache, adapter: PeftAdapter | None) -> np.ndarray:
        """The recurrence as it is defined, one token after the other. N counts value heads."""
        net, count = self.architecture.delta_net, len(x_TD)
        assert net
        qkv_TC, gate_TV, beta_TN, step_TN = (self._project(x_TD, name, layer, adapter) for name in DELTA_NET[:-1])
        taps_C1W, log_rate_N, step_bias_N, norm_V = (
            self._read(layer_path(layer, f"linear_attn.{name}"))
            for name in ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
        )
        state_NHV, recent_WC = cache.states.get(layer) or (
            np.zeros((net.value_heads, net.key_dim, net.value_dim), np.float32),
            np.zeros((net.conv_width - 1, qkv_TC.shape[1]), np.float32),
        )
        qkv_TC = np.concatenate([recent_WC, qkv_TC])
        mixed_TC = _silu(sum(qkv_TC[tap : tap + count] * taps_C1W[:, 0, tap] for tap in range(net.conv_width)))
        q_TC, k_TC, v_TC = np.split(mixed_TC, np.cumsum(net.qkv_widths[:2]), axis=-1)
        q_TNH, k_TNH = (
            _unit(x.reshape(count, net.key_heads, -1)).repeat(net.value_heads // net.key_heads, axis=1)
            for x in (q_TC, k_TC)
        )
        decay_TN = np.exp(-np.exp(log_rate_N) * np.logaddexp(0, step_TN + step_bias_N))
        v_TNV, beta_TN = v_TC.reshape(count, net.value_heads, -1), special.expit(beta_TN)
        out_TNV = np.empty_like(v_TNV)
        for t in range(count):
            state_NHV = state_NHV * decay_TN[t, :, None, None]
            error_N1V = v_TNV[t, :, None] - k_TNH[t, :, None] @ state_NHV
            state_NHV += k_TNH[t, :, :, None] * (beta_TN[t, :, None, None] * error_N1V)
            out_TNV[t] = (q_TNH[t, :, None] @ state_NHV)[:, 0] * net.key_dim**-0.5
        cache.states[layer] = state_NHV, qkv_TC[count:]
        normed_TV = (self._unit_rms(out_TNV) * norm_V).reshape(count, -1)
        return self._project(normed_TV * _silu(gate_TV), "out_proj", layer, adapter)

    def _mlp(self, x_TD: np.ndarray, layer: int, adapter: PeftAdapter | None) -> np.ndarray:
        gate_TF, up_TF = (self._project(x_TD, name, layer, adapter) for name in ("gate_proj", "up_proj"))
        return self._project(_silu(gate_TF) * up_TF, "down_proj", layer, adapter)

    def _experts(self, x_TD: np.ndarray, layer: int, adapter: PeftAdapter | None) -> np.ndarray:
        experts = self.architecture.experts
        assert experts
        weights_TE = special.softmax(self._project(x_TD, ROUTER, layer, adapter), axis=-1)
        np.put_along_axis(weights_TE, np.argsort(-weights_TE, stable=True)[:, experts.per_token :], 0, axis=-1)
        if experts.renormalised:
            weights_TE /= weights_TE.sum(axis=-1, keepdims=True)
        y_TD = np.zeros_like(x_TD)
        for expert in np.flatnonzero(weights_TE.any(axis=0)).tolist():
            gate_FD, up_FD, down_DF = (self._read(f"{expert_path(layer, expert, name)}.weight") for name in MLP)
            own = np.flatnonzero(weights_TE[:, expert])
            gate_up_TF = np.concatenate([x_TD[own] @ gate_FD.T, x_TD[own] @ up_FD.T], axis=1)
            gate_TF, up_TF = np.split(gate_up_TF + self._lora(x_TD[own], ROUTED[0], layer, adapter, expert), 2, axis=1)
            hidden_TF = _silu(gate_TF) * up_TF
            out_TD = hidden_TF @ down_DF.T + self._lora(hidden_TF, ROUTED[1], layer, adapter, expert)
            y_TD[own] += weights_TE[own, expert, None] * out_TD
        if experts.has_shared:
            gate_T1 = special.expit(self._project(x_TD, SHARED_GATE, layer, adapter))
            y_TD += gate_T1 * self._mlp(x_TD, layer, adapter)
        return y_TD

    def _project(self, x: np.ndarray, name: str, layer: int, adapter: PeftAdapter | None) -> np.ndarray:
        is_tied = name == HEAD and self.architecture.tied_head
        path = EMBEDDING if is_tied else self.architecture.module_path(name, layer)
        y = x @ self._read(f"{path}.weight").T
        if name in self.architecture.biased:
            y += self._read(f"{path}.bias")
        y += self._lora(x, name, layer, adapter)
        return y

    def _lora(self, x: np.ndarray, name: str, layer: int, adapter: PeftAdapter | None, *expert: int) -> Any:
        if not adapter or name not in adapter.factors:
            return 0
        place = () if name == HEAD else (self.architecture.layers_with(name).index(layer), *expert)
        a, b = (factor[place] for factor in adapter.factors[name])
        return adapter.scale * (x @ a.T) @ b.T

    def _norm(self, x: np.ndarray, path: str) -> np.ndarray:
        return self._unit_rms(x) * (self._read(f"{path}.weight") + self.architecture.norm_offset)

    def _unit_rms(self, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.architecture.norm_eps)

    def _rotate(self, x_NTH: np.ndarray, positions_T: np.ndarray) -> np.ndarray:
        angles = positions_T[:, None].astype(np.float32) * self._frequencies
        real, imaginary, unturned = np.split(x_NTH, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
        turned = (real + 1j * imaginary) * np.exp(1j * angles) * self.architecture.rope.amplitude
        return np.concatenate([turned.real, turned.imag, unturned], axis=-1)


def _silu(x: Any) -> np.ndarray:
    return x * special.expit(x)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)
