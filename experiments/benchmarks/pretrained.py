"""Three pretrained transformers in plain JAX, downloaded from Hugging Face, each with a task to fine-tune it on.

The text is the language reference that ships with Python, cut into rows of 32 tokens. Under --tiny nothing is
downloaded: each model is then one narrow layer with random weights, and a token is a byte.
"""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import TINY, sized

LENGTH = 32
LAYERS, HEADS = sized(6, 1), 12  # of every model
_TINY_WIDTH, _BYTES = 24, 256
TOPICS = ("specialnames", "types", "compound", "formatstrings", "string-methods", "debugger", "typesseq", "execmodel")

Params = dict[str, jax.Array]  # under the names of the checkpoint


class Rows(NamedTuple):
    tokens: np.ndarray
    topics: np.ndarray


class Pretrained(NamedTuple):
    """A model, its `loss(params, rows)`, and shuffled rows of text."""

    params: Params
    loss: Callable[[Params, Rows], jax.Array]
    data: Rows

    def batch(self, size: int = 8, index: int = 0) -> Rows:
        return Rows(*(column[index * size : (index + 1) * size] for column in self.data))


def reranker() -> Pretrained:
    """An encoder of MiniLM's shape that was trained to rank passages, with the same new head."""
    return minilm("cross-encoder/ms-marco-MiniLM-L6-v2")


def minilm(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> Pretrained:
    """An encoder of 22.6 million parameters, with a new head that tells a row's topic."""
    params = _tiny_encoder() if TINY else _weights(name, unused=("pooler", "position_ids", "classifier"))
    head = np.random.default_rng(0).normal(size=(len(TOPICS), sized(384, _TINY_WIDTH))).astype("f4") * 0.02
    params |= {"head.weight": jnp.asarray(head), "head.bias": jnp.zeros(len(TOPICS), jnp.float32)}

    def loss(params: Params, rows: Rows) -> jax.Array:
        logits = encode(params, rows.tokens).mean(axis=1) @ params["head.weight"].T + params["head.bias"]
        return _cross_entropy(logits, rows.topics)

    return Pretrained(params, loss, _rows(name))


def distilgpt2() -> Pretrained:
    """DistilGPT2, a language model of 81.9 million parameters, which predicts each next token."""
    name = "distilbert/distilgpt2"

    def loss(params: Params, rows: Rows) -> jax.Array:
        return _cross_entropy(predict(params, rows.tokens)[:, :-1], rows.tokens[:, 1:])

    params = _tiny_decoder() if TINY else _weights(name, unused=(".attn.bias",))
    return Pretrained(params, loss, _rows(name))


def encode(params: Params, tokens: np.ndarray) -> jax.Array:
    """MiniLM's last hidden states, for rows without padding."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    word, position, kind = (
        params[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = _normalize(params, "embeddings.LayerNorm", word[tokens] + position[: tokens.shape[1]] + kind[0], 1e-12)
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        mixed = _attend(
            *(dense(f"{layer}.attention.self.{part}", x) for part in ("query", "key", "value")), causal=False
        )
        x += dense(f"{layer}.attention.output.dense", mixed)
        x = _normalize(params, f"{layer}.attention.output.LayerNorm", x, 1e-12)
        x += dense(f"{layer}.output.dense", jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False))
        x = _normalize(params, f"{layer}.output.LayerNorm", x, 1e-12)
    return x


def predict(params: Params, tokens: np.ndarray) -> jax.Array:
    """DistilGPT2's logits."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    words = params["transformer.wte.weight"]
    x = words[tokens] + params["transformer.wpe.weight"][: tokens.shape[1]]
    for layer in (f"transformer.h.{index}" for index in range(LAYERS)):
        parts = jnp.split(dense(f"{layer}.attn.c_attn", _normalize(params, f"{layer}.ln_1", x, 1e-5)), 3, axis=-1)
        x += dense(f"{layer}.attn.c_proj", _attend(*parts, causal=True))
        hidden = dense(f"{layer}.mlp.c_fc", _normalize(params, f"{layer}.ln_2", x, 1e-5))
        x += dense(f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return _normalize(params, "transformer.ln_f", x, 1e-5) @ words.T


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, *, causal: bool) -> jax.Array:
    heads = (x.reshape(*x.shape[:2], HEADS, -1) for x in (query, key, value))
    return jax.nn.dot_product_attention(*heads, is_causal=causal).reshape(query.shape)


def _normalize(params: Params, name: str, x: jax.Array, epsilon: float) -> jax.Array:
    return jax.nn.standardize(x, epsilon=epsilon) * params[f"{name}.weight"] + params[f"{name}.bias"]


def _cross_entropy(logits: jax.Array, labels: np.ndarray) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), jnp.asarray(labels)).mean()


def _weights(model: str, unused: tuple[str, ...]) -> Params:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    arrays = load_file(hf_hub_download(model, "model.safetensors"))
    used = (name for name in arrays if not any(part in name for part in unused))
    return {name.removeprefix("bert."): jnp.asarray(arrays[name]) for name in used}


def _tiny_encoder() -> Params:
    layer, square = "encoder.layer.0", (_TINY_WIDTH, _TINY_WIDTH)
    attention = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
    return _random_weights(
        [f"embeddings.{name}_embeddings" for name in ("word", "position", "token_type")],
        {f"{layer}.{name}": square for name in (*attention, "intermediate.dense", "output.dense")},
        [f"{name}.LayerNorm" for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output")],
    )


def _tiny_decoder() -> Params:
    layer, widths = "transformer.h.0", {"attn.c_attn": 3, "attn.c_proj": 1, "mlp.c_fc": 1, "mlp.c_proj": 1}
    return _random_weights(
        ["transformer.wte", "transformer.wpe"],
        {f"{layer}.{name}": (_TINY_WIDTH, times * _TINY_WIDTH) for name, times in widths.items()},
        [f"{layer}.ln_1", f"{layer}.ln_2", "transformer.ln_f"],
    )


def _random_weights(embeddings: list[str], dense: dict[str, tuple[int, int]], norms: list[str]) -> Params:
    rng = np.random.default_rng(0)
    matrices = dict.fromkeys(embeddings, (_BYTES, _TINY_WIDTH)) | dense
    arrays = {f"{name}.weight": rng.normal(0, 0.1, shape) for name, shape in matrices.items()}
    arrays |= {f"{name}.bias": np.zeros(columns) for name, (_, columns) in dense.items()}
    arrays |= {f"{name}.weight": np.ones(_TINY_WIDTH) for name in norms}
    arrays |= {f"{name}.bias": np.zeros(_TINY_WIDTH) for name in norms}
    return {name: jnp.asarray(array.astype("f4")) for name, array in arrays.items()}


def _tokenizer(model: str) -> Callable[[str], list[int]]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.truncation = tokenizer.padding = None
    encode_text = tokenizer.compile().encode
    return lambda text: encode_text(text, add_special_tokens=False).ids


def _rows(model: str) -> Rows:
    tokenize = (lambda text: list(text.encode())) if TINY else _tokenizer(model)
    texts = [tokenize(" ".join(topics[topic].split())) for topic in TOPICS]
    tokens = [np.array(ids[: len(ids) // LENGTH * LENGTH], np.int32).reshape(-1, LENGTH) for ids in texts]
    labels = np.repeat(np.arange(len(TOPICS), dtype=np.int32), [len(rows) for rows in tokens])
    order = np.random.default_rng(0).permutation(len(labels))
    return Rows(np.concatenate(tokens)[order], labels[order])
