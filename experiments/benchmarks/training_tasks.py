"""Small training runs as people write them: minibatches, AdamW and its kin, warm-up and decay, thousands of steps.

The data are the source and the help text of Python's standard library, scikit-learn's digits, and functions drawn at
random.
"""

import dataclasses
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from cgd_jax import Run

Params = Any
LETTERS = 96  # printable ASCII, and one code for everything else


class Task(NamedTuple):
    """A model and its data. `batch(key)` draws a training batch, and `loss` also takes `held_out`."""

    init: Callable[[jax.Array], Params]
    loss: Callable[[Params, Any], jax.Array]
    batch: Callable[[jax.Array], Any]
    held_out: Any

    def score(self, optimizer: optax.GradientTransformation, steps: int, seed: Any) -> tuple[jax.Array, Any]:
        """The held-out loss after training, and the optimiser's state."""
        params, state = train(self, optimizer, steps, seed)
        return self.loss(params, self.held_out), state


class Loop(NamedTuple):
    """A run with a loop of its own. `score` is as for a `Task`: positive, and lower is better."""

    score: Callable[[optax.GradientTransformation, int, Any], tuple[jax.Array, Any]]


def held_out_key() -> jax.Array:
    return jax.random.key(9)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def gaussians(key: jax.Array, shapes: dict[str, tuple[int, ...]], std: float | None = None) -> Params:
    """Normal weights, with a variance of 1 / fan-in unless `std` is given."""
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    scales = {name: std or float(np.prod(shape[:-1])) ** -0.5 for name, shape in shapes.items()}
    return {name: scales[name] * jax.random.normal(keys[name], shape) for name, shape in shapes.items()}


def noise_like(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Normal noise that is independent of what `key` itself draws."""
    return jax.random.normal(jax.random.fold_in(key, 1), shape)


@functools.cache
def corpus(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The letters of "code" or of "prose": nine tenths to train on, and the rest."""
    if name == "code":
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:60]
        raw = b"".join(file.read_bytes() for file in files)
    else:
        raw = "".join(dict.fromkeys(topics.values())).encode()
    letters = np.frombuffer(raw, np.uint8).astype(np.int32) - 32
    letters[(letters < 0) | (letters >= LETTERS)] = LETTERS - 1
    split = len(letters) * 9 // 10
    return letters[:split], letters[split:]


def text_data(name: str, context: int, rows: int, held_out_rows: int) -> tuple[Callable[[jax.Array], Any], Any]:
    """Batches of `context + 1` letters in a row, and a held-out one."""

    def excerpts(letters: np.ndarray, rows: int, key: jax.Array) -> jax.Array:
        starts = jax.random.randint(key, (rows, 1), 0, len(letters) - context - 1)
        return jnp.asarray(letters)[starts + jnp.arange(context + 1)]

    train, held_out = corpus(name)
    return functools.partial(excerpts, train, rows), excerpts(held_out, held_out_rows, held_out_key())


def causal_attention(qkv: jax.Array, heads: int = 2) -> jax.Array:
    rows, length, _ = qkv.shape
    query, key, value = jnp.split(qkv.reshape(rows, length, 3 * heads, -1).swapaxes(1, 2), 3, axis=1)
    scores = query @ key.mT / query.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -1e9))
    return (weights @ value).swapaxes(1, 2).reshape(rows, length, -1)


def gpt(width: int = 32, context: int = 16, rows: int = 16, std: float | None = None, text: str = "code") -> Task:
    """A decoder of two pre-norm blocks that predicts the next letter."""
    shapes = {"tok": (LETTERS, width), "pos": (context, width), "head": (width, LETTERS)}
    for block in range(2):
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        shapes |= {f"{name}{block}": (a * width, b * width) for name, (a, b) in sizes.items()}

    def loss(p: Params, letters: jax.Array) -> jax.Array:
        def layer_norm(x: jax.Array, index: int) -> jax.Array:
            return p[f"gain{index}"] * jax.nn.standardize(x, epsilon=1e-6)

        x = p["tok"][letters[:, :-1]] + p["pos"]
        for block in range(2):
            x += causal_attention(layer_norm(x, 2 * block) @ p[f"qkv{block}"]) @ p[f"out{block}"]
            x += jax.nn.relu(layer_norm(x, 2 * block + 1) @ p[f"up{block}"]) @ p[f"down{block}"]
        return cross_entropy(layer_norm(x, 4) @ p["head"], letters[:, 1:])

    def init(key: jax.Array) -> Params:
        return gaussians(key, shapes, std) | {f"gain{index}": jnp.ones(width) for index in range(5)}

    return Task(init, loss, *text_data(text, context, rows, 512))


@functools.cache
def pretrained() -> Params:
    """The small GPT after 6,000 steps on code."""
    setting = Setting(gpt, adamw, cosine, 6000, 0.007)
    return jax.jit(lambda: train(setting.task, setting.optimizer(setting.rate), setting.steps)[0])()


def fine_tuning() -> Task:
    start = pretrained()
    return gpt(text="prose")._replace(init=lambda _: start)


def lora(rank: int = 4) -> Task:
    """Fine-tuning through a product of two thin factors for each matrix. The second starts at zero."""
    start, whole = pretrained(), gpt(text="prose")
    shapes = {name: weight.shape for name, weight in start.items() if weight.ndim == 2}

    def init(key: jax.Array) -> Params:
        down = gaussians(key, {name: (rows, rank) for name, (rows, _) in shapes.items()})
        return {name: (down[name], jnp.zeros((rank, columns))) for name, (_, columns) in shapes.items()}

    def loss(factors: Params, letters: jax.Array) -> jax.Array:
        return whole.loss(start | {name: start[name] + down @ up for name, (down, up) in factors.items()}, letters)

    return whole._replace(init=init, loss=loss)


def init_mlp(key: jax.Array, inputs: int, width: int, outputs: int) -> Params:
    weights = gaussians(key, {"a": (inputs, width), "b": (width, width), "c": (width, outputs)})
    return weights | {"u": jnp.zeros(width), "v": jnp.zeros(width)}


def mlp(p: Params, x: jax.Array, activation: Callable[[jax.Array], jax.Array]) -> jax.Array:
    for weight, bias in ("au", "bv"):
        x = activation(x @ p[weight] + p[bias])
    return x @ p["c"]


def ngram(rows: int = 64, width: int = 128) -> Task:
    """The next letter from the embeddings of the last six."""

    def init(key: jax.Array) -> Params:
        return init_mlp(key, 6 * 16, width, LETTERS) | {"tok": jax.random.normal(key, (LETTERS, 16))}

    def loss(p: Params, letters: jax.Array) -> jax.Array:
        embedded = p["tok"][letters[:, :-1]].reshape(len(letters), -1)
        return cross_entropy(mlp(p, embedded, jax.nn.relu), letters[:, -1])

    return Task(init, loss, *text_data("code", 6, rows, 16384))


def drawn_afresh(draw: Callable[[jax.Array, int], Any], rows: int) -> tuple[Callable[[jax.Array], Any], Any]:
    return lambda key: draw(key, rows), draw(held_out_key(), 8192)


def teacher(quantised: bool = False) -> Task:
    """A tanh network that fits a noisy network of sines. Quantised, its weights are rounded straight through."""
    target = gaussians(jax.random.key(5), {"a": (16, 24), "b": (24, 4)})

    def draw(key: jax.Array, rows: int) -> Any:
        x = jax.random.normal(key, (rows, 16))
        return x, jnp.sin(1.5 * x @ target["a"]) @ target["b"] + 0.1 * noise_like(key, (rows, 4))

    def rounded(weight: jax.Array) -> jax.Array:
        return weight + jax.lax.stop_gradient(jnp.round(16 * weight) / 16 - weight)

    def loss(p: Params, batch: Any) -> jax.Array:
        x, y = batch
        return jnp.mean((mlp(jax.tree.map(rounded, p) if quantised else p, x, jnp.tanh) - y) ** 2)

    return Task(lambda key: init_mlp(key, 16, 64, 4), loss, *drawn_afresh(draw, 64))


def digit_data(rows: int, unseen_images: bool = True) -> tuple[Callable[[jax.Array], Any], Any]:
    """Digits under fresh pixel noise. The first 1,400 are for training."""
    images, labels = (jnp.asarray(array) for array in load_digits(return_X_y=True))

    def draw(key: jax.Array, rows: int, first: int, last: int) -> Any:
        picked = jax.random.randint(key, (rows,), first, last)
        return images[picked] / 6 + 0.7 * noise_like(key, (rows, 64)), labels[picked]

    held_out = draw(held_out_key(), 8192, *((1400, len(labels)) if unseen_images else (0, 1400)))
    return lambda key: draw(key, rows, 0, 1400), held_out


def batch_norm() -> Task:
    def loss(p: Params, batch: Any) -> jax.Array:
        return cross_entropy(mlp(p, batch[0], lambda x: jax.nn.relu(jax.nn.standardize(x, axis=0))), batch[1])

    return Task(lambda key: init_mlp(key, 64, 96, 10), loss, *digit_data(64))


def softmax() -> Task:
    data = digit_data(64, unseen_images=False)
    return Task(lambda _: jnp.zeros((64, 10)), lambda w, batch: cross_entropy(batch[0] @ w, batch[1]), *data)


def regression() -> Task:
    def draw(key: jax.Array, rows: int) -> Any:
        x = jax.random.normal(key, (rows, 32)) * jnp.arange(1, 33.0) ** -0.5
        return x, 3 * x.sum(axis=1) + noise_like(key, (rows,))

    return Task(lambda _: jnp.zeros(32), lambda w, xy: jnp.mean((xy[0] @ w - xy[1]) ** 2), *drawn_afresh(draw, 16))


def adamw(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95, weight_decay=0.1))


def momentum(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.sgd(rate, momentum=0.9)


def cosine(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    """A warm-up over a tenth of the run, and a cosine down to a tenth of the peak."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 10, steps, 0.1)
    return lambda step: peak * shape(step)


def constant(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    return peak


def spiked(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    """`cosine`, but 100 times as high for five steps, a third of the way in."""
    calm, start = cosine(peak, steps), steps // 3
    return lambda step: calm(step) * jnp.where((start <= step) & (step < start + 5), 100, 1)


@dataclasses.dataclass(frozen=True)
class Setting:
    """A task with its base optimiser and schedule. `rate` is the best peak on a grid of doublings, for seed 0."""

    make_task: Callable[[], Task | Loop]
    base: Callable[[optax.ScalarOrSchedule], optax.GradientTransformation]
    schedule: Callable[[Any, int], optax.ScalarOrSchedule]
    steps: int
    rate: float

    @functools.cached_property
    def task(self) -> Task | Loop:
        with jax.ensure_compile_time_eval():
            return self.make_task()

    @property
    def calm(self) -> "Setting":
        """The same without a spike. Its tuned run is the yardstick."""
        return dataclasses.replace(self, schedule=cosine) if self.schedule is spiked else self

    def optimizer(self, rate: Any) -> optax.GradientTransformation:
        return self.base(self.schedule(rate, self.steps))

    def run(self, optimizer: optax.GradientTransformation, seed: int = 0) -> Run:
        """For `trajectory` and `diagnose`. Its batches are drawn like those of `train`, from other keys."""
        task, key = self.task, jax.random.key(seed + 100)
        params = task.init(jax.random.key(seed))
        return Run(task.loss, params, optimizer, batch_fn=lambda key, _: task.batch(key), key=key)


def descend(optimizer: optax.GradientTransformation, loss: Callable, params: Params, state: Any) -> tuple[Params, Any]:
    """One step, as in a loop on minibatches: the optimiser is told the loss's value, and cannot call it."""
    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optax.with_extra_args_support(optimizer).update(grads, state, params, value=value)
    return optax.apply_updates(params, updates), state


def train(task: Task, optimizer: optax.GradientTransformation, steps: int, seed: Any = 0) -> tuple[Params, Any]:
    """The final parameters and optimiser state. The seed draws the initial weights and the batches."""

    def step(carry: tuple[Params, Any], key: jax.Array) -> tuple[tuple[Params, Any], None]:
        batch = task.batch(key)
        return descend(optimizer, lambda params: task.loss(params, batch), *carry), None

    params = task.init(jax.random.key(seed))
    return jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(jax.random.key(seed + 100), steps))[0]


DEVELOPMENT = {
    "GPT, AdamW": Setting(lambda: gpt(64, 32, 8, std=0.02), adamw, cosine, 3000, 0.00125),
    "small GPT, Muon": Setting(gpt, optax.contrib.muon, cosine, 2000, 0.03),
    "small GPT, Lion": Setting(gpt, optax.lion, cosine, 3000, 0.001),
    "small GPT, AdamW, spike": Setting(gpt, adamw, spiked, 3000, 0.007),
    "fine-tuning, AdamW": Setting(fine_tuning, adamw, cosine, 600, 0.004),
    "LoRA, Adam": Setting(lora, optax.adam, cosine, 600, 0.02),
    "n-gram, AdamW, constant": Setting(ngram, adamw, constant, 3000, 0.002),
    "n-gram, AdamW, 20,000 steps": Setting(ngram, adamw, cosine, 20000, 0.005),
    "n-gram, Adafactor": Setting(ngram, optax.adafactor, cosine, 3000, 0.04),
    "n-gram, batch 4": Setting(lambda: ngram(rows=4), adamw, cosine, 6000, 0.002),
    "n-gram, batch 1,024": Setting(lambda: ngram(rows=1024), adamw, cosine, 1500, 0.02),
    "n-gram, width 768": Setting(lambda: ngram(width=768), adamw, cosine, 1500, 0.006),
    "batch norm, momentum, constant": Setting(batch_norm, momentum, constant, 3000, 0.015),
    "teacher, Adam": Setting(teacher, optax.adam, cosine, 3000, 0.0075),
    "quantised teacher, Adam": Setting(lambda: teacher(quantised=True), optax.adam, cosine, 2000, 0.008),
    "softmax from zero, Adam": Setting(softmax, optax.adam, cosine, 2000, 0.02),
    "regression from zero, SGD": Setting(regression, optax.sgd, cosine, 2000, 0.08),
    "regression from zero, Adam, constant": Setting(regression, optax.adam, constant, 2000, 0.01),
}
