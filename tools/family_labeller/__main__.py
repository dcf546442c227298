"""Fits the family labeller to the examples beside this file, and writes its weights into the package.

A word's weight is its own part plus a linear function of its embedding, so words that no example has get one too.
The two are added up here, which leaves the labeller a plain table.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import linalg, sparse

from gzero_jax.config import FAMILIES
from gzero_jax.io.rows import read_rows
from gzero_jax.method.task_families import OPENS, WEIGHTS, features
from gzero_jax.pretrained.architecture import EMBEDDING
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat

_EMBEDDINGS_OF = "HuggingFaceTB/SmolLM2-360M-Instruct"
_COMMONEST_WORDS = 12_000
# These were chosen by the printed leave-one-out figures, and never by the test's proposals.
_RIDGE = 1.0
_OPENINGS = 2.0
_BY_EMBEDDING = 1.4
_OPENINGS_BY_EMBEDDING = 3.5


def embed_words() -> tuple[list[str], np.ndarray]:
    model = PretrainedModel.open(_EMBEDDINGS_OF)
    vocabulary = Chat(model, "auto").tokenizer.backend.get_vocab()
    words = sorted((token for token in vocabulary if re.fullmatch("Ġ[a-z]+", token)), key=vocabulary.get)
    words = words[:_COMMONEST_WORDS]
    vectors = model.tensors.read(f"{EMBEDDING}.weight")[[vocabulary[word] for word in words]].astype(np.float32)
    vectors -= vectors.mean(axis=0)
    return [word[1:] for word in words], vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def fit(questions: Sequence[str], families: Sequence[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Ridge regression in its dual form. Gives the features, their weights, and each example's label when left out."""
    words, vectors_WE = embed_words()
    found = list(map(features, questions))
    embedded = [*words, *(OPENS + word for word in words)]
    repeated = {name for name, count in Counter(name for each in found for name in each).items() if count > 1}
    names = [*embedded, *sorted(repeated.difference(embedded))]
    column = {name: index for index, name in enumerate(names)}
    has_NF = sparse.lil_array((len(found), len(names)), dtype=np.float32)
    for row, each in enumerate(found):
        has_NF[row, [column[name] for name in each if name in column]] = max(1, len(each)) ** -0.5
    has_NF = has_NF.tocsr()

    # How freely each feature's weight may vary: by itself, and together with those of like words.
    own_F = np.array([_OPENINGS if re.match(r"\^|first:|last:|end:", name) else 1 for name in names], np.float32) ** 2
    parts = {0: _BY_EMBEDDING * vectors_WE, len(words): _OPENINGS_BY_EMBEDDING * vectors_WE}
    pooled = {start: has_NF[:, start : start + len(words)] @ vectors for start, vectors in parts.items()}
    kernel_NN = (has_NF * own_F @ has_NF.T).toarray() + sum(each @ each.T for each in pooled.values())
    inverse_NN = linalg.inv(kernel_NN + _RIDGE * np.eye(len(found), dtype=np.float32))
    targets_NC = np.equal.outer(families, FAMILIES).astype(np.float32)
    duals_NC = inverse_NN @ targets_NC

    weights_FC = own_F[:, None] * (has_NF.T @ duals_NC)
    for start, vectors in parts.items():
        weights_FC[start : start + len(words)] += vectors @ (pooled[start].T @ duals_NC)
    left_out_NC = targets_NC - duals_NC / inverse_NN.diagonal()[:, None]
    return names, weights_FC, np.take(FAMILIES, left_out_NC.argmax(axis=1))


def main() -> None:
    rows = list(read_rows(Path(__file__).with_name("model_labelled_examples.jsonl")))
    questions, families, authors = (np.array([row.text(key) for row in rows]) for key in ("question", "family", "by"))
    names, weights, left_out = fit(questions, families)
    for author, count in Counter(authors).items():
        print(f"{np.mean((left_out == families)[authors == author]):.1%} of {count} by {author}, each left out")
    np.savez_compressed(
        WEIGHTS,
        features=np.frombuffer("\n".join(names).encode(), np.uint8),
        weights=np.round(127 * weights / np.abs(weights).max()).astype(np.int8),
    )


if __name__ == "__main__":
    main()
