"""Nine more training runs, with other models, optimisers and schedules.

All were used to tune `stabilize`. docs/benchmarks/ says which of them chose constants of `diagnose`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from training_tasks import (
    LETTERS,
    Params,
    Setting,
    Task,
    adamw,
    constant,
    cosine,
    cross_entropy,
    digit_data,
    drawn_afresh,
    gaussians,
    init_mlp,
    mlp,
    noise_like,
    text_data,
)


def cnn() -> Task:
    """Two 3 × 3 convolutions with batch norm, on noisy digits."""

    def loss(p: Params, batch: Any) -> jax.Array:
        x = batch[0].reshape(-1, 8, 8, 1)
        for kernel in (p["first"], p["second"]):
            x = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(jax.nn.standardize(x, axis=(0, 1, 2)))
        return cross_entropy(x.reshape(len(x), -1) @ p["head"], batch[1])

    shapes = {"first": (3, 3, 1, 16), "second": (3, 3, 16, 32), "head": (128, 10)}
    return Task(lambda key: gaussians(key, shapes), loss, *digit_data(32))


def gru(width: int = 48) -> Task:
    """A recurrent network that predicts the next letter of prose."""

    def loss(p: Params, letters: jax.Array) -> jax.Array:
        def cell(hidden: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
            reset, keep = jnp.split(jax.nn.sigmoid(inputs[:, width:] + hidden @ p["gates"]), 2, axis=1)
            hidden = keep * hidden + (1 - keep) * jnp.tanh(inputs[:, :width] + (reset * hidden) @ p["mix"])
            return hidden, hidden

        _, states = jax.lax.scan(cell, jnp.zeros((len(letters), width)), p["tok"][letters.T[:-1]])
        return cross_entropy(states @ p["head"], letters.T[1:])

    shapes = {"tok": (LETTERS, 3 * width), "gates": (width, 2 * width), "mix": (width, width), "head": (width, LETTERS)}
    return Task(lambda key: gaussians(key, shapes), loss, *text_data("prose", 12, 16, 1024))


def denoiser() -> Task:
    """Restore digits from a noisier copy, with float32 weights and bfloat16 layers."""
    digits, held_out = digit_data(64)

    def corrupt(key: jax.Array, images: jax.Array) -> Any:
        return images * jax.random.bernoulli(jax.random.fold_in(key, 2), 0.7, images.shape), images

    def loss(p: Params, batch: Any) -> jax.Array:
        restored = mlp(optax.tree.cast(p, jnp.bfloat16), batch[0].astype(jnp.bfloat16), jax.nn.gelu)
        return jnp.mean((restored.astype(jnp.float32) - batch[1]) ** 2)

    def batch(key: jax.Array) -> Any:
        return corrupt(key, digits(key)[0])

    return Task(lambda key: init_mlp(key, 64, 96, 64), loss, batch, corrupt(jax.random.key(1), held_out[0]))


def recommender(users: int = 300, items: int = 200) -> Task:
    """Embeddings, of which each batch touches a few rows, fitted to noisy ratings of rank 6."""
    truth = gaussians(jax.random.key(3), {"user": (users, 6), "item": (items, 6)}, std=0.7)

    def rating(p: Params, pairs: jax.Array) -> jax.Array:
        return jnp.sum(p["user"][pairs // items] * p["item"][pairs % items], axis=1)

    def draw(key: jax.Array, rows: int) -> Any:
        pairs = jax.random.randint(key, (rows,), 0, users * items)
        return pairs, rating(truth, pairs) + 0.5 * noise_like(key, (rows,))

    def init(key: jax.Array) -> Params:
        return gaussians(key, {"user": (users, 12), "item": (items, 12)}, std=0.1)

    return Task(init, lambda p, batch: jnp.mean((rating(p, batch[0]) - batch[1]) ** 2), *drawn_afresh(draw, 128))


def residual(blocks: int = 6, width: int = 32) -> Task:
    """A deep residual network whose branches end in zeros. It learns the classes of a random network."""
    labeller = init_mlp(jax.random.key(4), width, 32, 8)

    def draw(key: jax.Array, rows: int) -> Any:
        x = jax.random.normal(key, (rows, width))
        return x, jax.random.categorical(jax.random.fold_in(key, 1), 8 * mlp(labeller, 2 * x, jnp.tanh))

    def init(key: jax.Array) -> Params:
        weights = gaussians(key, {f"up{i}": (width, 2 * width) for i in range(blocks)} | {"head": (width, 8)})
        return weights | {f"down{i}": jnp.zeros((2 * width, width)) for i in range(blocks)}

    def loss(p: Params, batch: Any) -> jax.Array:
        x, labels = batch
        for i in range(blocks):
            x += jax.nn.silu(jax.nn.standardize(x) @ p[f"up{i}"]) @ p[f"down{i}"]
        return cross_entropy(x @ p["head"], labels)

    return Task(init, loss, *drawn_afresh(draw, 64))


def mixture_density(components: int = 4) -> Task:
    """The likelihood of a Gaussian mixture, for the inverse of a function that folds back on itself."""

    def draw(key: jax.Array, rows: int) -> Any:
        y = jax.random.uniform(key, (rows, 1), minval=-10, maxval=10)
        return (7 * jnp.sin(0.75 * y) + y / 2 + noise_like(key, (rows, 1))) / 5, y

    def loss(p: Params, batch: Any) -> jax.Array:
        logits, means, log_widths = jnp.split(mlp(p, batch[0], jax.nn.elu), 3, axis=1)
        densities = jax.scipy.stats.norm.logpdf(batch[1], 5 * means, jnp.exp(log_widths))
        return -jnp.mean(jax.nn.logsumexp(jax.nn.log_softmax(logits) + densities, axis=1))

    return Task(lambda key: init_mlp(key, 1, 48, 3 * components), loss, *drawn_afresh(draw, 128))


def mixer(width: int = 24) -> Task:
    """One MLP-Mixer block on the 16 patches of a digit, with dropout."""
    digits, held_out = digit_data(32)

    def loss(p: Params, batch: Any) -> jax.Array:
        images, labels, kept = batch
        x = images.reshape(-1, 4, 2, 4, 2).swapaxes(2, 3).reshape(-1, 16, 4) @ p["patch"]
        x += (jax.nn.relu(jax.nn.standardize(x).mT @ p["across"]) @ p["back"]).mT
        x += jax.nn.relu(jax.nn.standardize(x) @ p["up"]) @ p["down"]
        return cross_entropy((kept * x.mean(axis=1)) @ p["head"], labels)

    def batch(key: jax.Array) -> Any:
        return *digits(key), jax.random.bernoulli(jax.random.fold_in(key, 2), 0.9, (32, width)) / 0.9

    shapes = {"patch": (4, width), "across": (16, 32), "back": (32, 16), "head": (width, 10)}
    shapes |= {"up": (width, width), "down": (width, width)}
    return Task(lambda key: gaussians(key, shapes), loss, batch, (*held_out, 1.0))


def contrastive() -> Task:
    """Match two noisy views of a digit among the others in its batch, by InfoNCE."""
    digits, held_out = digit_data(32)

    def views(key: jax.Array, images: jax.Array) -> jax.Array:
        return images + jax.random.normal(jax.random.fold_in(key, 2), (2, *images.shape))

    def loss(p: Params, pairs: jax.Array) -> jax.Array:
        codes = mlp(p, pairs, jax.nn.leaky_relu)
        left, right = codes / jnp.linalg.norm(codes, axis=-1, keepdims=True)
        return cross_entropy(5 * left @ right.T, jnp.arange(len(left)))

    test = views(jax.random.key(1), held_out[0][:1024])
    return Task(lambda key: init_mlp(key, 64, 64, 16), loss, lambda key: views(key, digits(key)[0]), test)


def quantile() -> Task:
    """Three quantiles of a target whose spread varies, by the pinball loss, which has a kink at every row."""
    truth, levels = init_mlp(jax.random.key(6), 8, 16, 2), jnp.array([0.1, 0.5, 0.9])

    def draw(key: jax.Array, rows: int) -> Any:
        x = jax.random.normal(key, (rows, 8))
        centre, spread = jnp.split(mlp(truth, 2 * x, jnp.sin), 2, axis=1)
        return x, 3 * centre + 0.5 * jnp.exp(spread) * noise_like(key, (rows, 1))

    def loss(p: Params, batch: Any) -> jax.Array:
        error = batch[1] - mlp(p, batch[0], jax.nn.relu)
        return jnp.mean(jnp.maximum(levels * error, (levels - 1) * error))

    return Task(lambda key: init_mlp(key, 8, 64, 3), loss, *drawn_afresh(draw, 64))


def nesterov(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(rate, momentum=0.9, nesterov=True))


def linear_decay(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    return lambda step: peak * (1 - step / steps)


def trapezoid(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    """A warm-up over a twentieth of the run, and a straight fall to zero over the last fifth."""
    return lambda step: peak * jnp.clip(jnp.minimum(20 * step / steps, 5 * (1 - step / steps)), max=1)


def staircase(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    """A tenth of the rate from half way, and a hundredth from three quarters."""
    shape = optax.piecewise_constant_schedule(1.0, {steps // 2: 0.1, 3 * steps // 4: 0.1})
    return lambda step: peak * shape(step)


SECOND_ROUND = {
    "GRU, RMSProp, linear decay": Setting(gru, optax.rmsprop, linear_decay, 2000, 0.04),
    "bfloat16 denoiser, AdamW, trapezoid": Setting(denoiser, adamw, trapezoid, 2000, 0.008),
    "recommender, Adagrad, constant": Setting(recommender, optax.adagrad, constant, 4000, 0.25),
}
UNSEEN = {
    "CNN, Nesterov": Setting(cnn, nesterov, cosine, 2000, 0.05),
    "residual network, NAdam, staircase": Setting(residual, optax.nadam, staircase, 3000, 0.004),
    "mixture density, AdaBelief": Setting(mixture_density, optax.adabelief, cosine, 3000, 0.02),
    "mixer, dropout, LAMB": Setting(mixer, optax.lamb, cosine, 2000, 0.02),
    "contrastive, RMSProp, trapezoid": Setting(contrastive, optax.rmsprop, trapezoid, 2000, 0.004),
    "quantiles, SGD, linear decay": Setting(quantile, optax.sgd, linear_decay, 3000, 2.0),
}
