"""The shapes of compiled programs. They are few and rounded, so that runs with other limits mostly share them."""

import math

from gzero_jax.config import EngineConfig
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.errors import UserError
from gzero_jax.policy import TokenLimits
from gzero_jax.scheduling.block_manager import PAGE_SIZE


def cache_pages(config: EngineConfig, mesh_context: MeshContext, sequences: int, per_sequence: int, room: float) -> int:
    """The pages of one data shard that decodes so many sequences, where the memory has `room` for so many."""
    fewest = per_sequence + 1  # The longest sequence, and the page that idle slots write to.
    if config.cache_tokens:
        if config.cache_tokens < fewest * PAGE_SIZE * mesh_context.data_shards:
            raise UserError(
                f"--cache_tokens={config.cache_tokens} cannot hold the longest prompt and answer. "
                f"Raise it to {fewest * PAGE_SIZE * mesh_context.data_shards}, or lower the token limits."
            )
        return config.cache_tokens // (PAGE_SIZE * mesh_context.data_shards)
    per_sequence = page_table_width(per_sequence)
    usual = (mesh_context.hardware.cached_tokens_per_slot or per_sequence * PAGE_SIZE) // PAGE_SIZE
    wanted = max(per_sequence, sequences * min(per_sequence, usual))
    return max(fewest, min(wanted + 1, int(room)))


def page_table_width(pages: int) -> int:
    """The entries of a sequence's page table: a power of two."""
    return max(8, 1 << (pages - 1).bit_length())


def pack_lengths(shortest: int, attention_block: int, limits: TokenLimits) -> tuple[int, ...]:
    """The shortest length, one that holds the longest sequence, and a power of two times the shortest in between."""
    shortest = math.ceil(shortest / attention_block) * attention_block
    if limits.group <= shortest:
        return (shortest,)
    multiple = math.ceil(limits.scored / shortest)
    middle = 1 << max(1, round(math.log2(multiple) / 2))
    return (shortest, middle * shortest, multiple * shortest)[: 3 if multiple > middle else 2]
