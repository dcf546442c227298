"""Gated DeltaNet's convolution and recurrence (arXiv 2412.06464), on one device's share of the heads.

Each value head keeps a matrix that maps keys to values. At every token it decays, and is then corrected by a share β
of the error that it makes on the token's key:

    state ← decay · state
    update = β · (value − key @ state)
    state ← state + keyᵀ @ update
    output = query @ state

A token at position 0 begins a sequence, and sees neither the state nor the tokens before it. So nothing ever has to
clear a state. All of this is in float32.

Arrays here have K key heads, G value heads for each, H features of a key, V of a value, C channels of a key head (its
query, its key and its values), W taps of the convolution, R rows of the cache, and L recurrent layers.
"""
