"""Six runs of further kinds, which were first given to `stabilize` after its constants were fixed."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from irregular_tasks import forward, init_layers, plain_loop
from sklearn.datasets import load_digits
from training_tasks import Loop, Params, Setting, constant, cosine, descend, held_out_key, noise_like
from unseen_tasks import linear_decay

HORIZON = 32  # moves in an episode on the pendulum


def swing(state: jax.Array, torque: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One move of a pendulum, whose state is its angle from upright and its speed. Returns the state and a cost."""
    angle, speed = jnp.unstack(state, axis=-1)
    speed = jnp.clip(speed + 0.1 * (10 * jnp.sin(angle) + 8 * jnp.clip(torque, -1, 1)), -8, 8)
    angle += 0.1 * speed
    return jnp.stack([angle, speed], axis=-1), 1 - jnp.cos(angle) + 0.01 * speed**2


def observe(state: jax.Array) -> jax.Array:
    angle, speed = jnp.unstack(state, axis=-1)
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), speed / 4], axis=-1)


def pendulums(key: jax.Array, count: int) -> jax.Array:
    return jax.random.uniform(key, (count, 2), minval=-1) * jnp.array([np.pi, 1])


def episode_cost(torque_for: Any, start: jax.Array) -> jax.Array:
    """The mean cost of a move, under a policy from observations to torques."""
    return jax.lax.scan(lambda state, _: swing(state, torque_for(observe(state))), start, length=HORIZON)[1].mean()


class Experience(NamedTuple):
    seen: jax.Array
    torque: jax.Array
    log_density: jax.Array
    advantage: jax.Array
    target: jax.Array


def ppo(episodes: int = 16, epochs: int = 4, minibatches: int = 4) -> Loop:
    """PPO with a clipped objective, generalised advantages and a critic. It swings a pendulum up."""

    def log_density(p: Params, seen: jax.Array, torque: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(torque, forward(p["actor"], seen)[..., 0], jnp.exp(p["log_spread"]))

    def collect(p: Params, key: jax.Array) -> Experience:
        def move(state: jax.Array, noise: jax.Array) -> tuple[jax.Array, Any]:
            torque = forward(p["actor"], observe(state))[:, 0] + jnp.exp(p["log_spread"]) * noise
            after, cost = swing(state, torque)
            return after, (observe(state), torque, -0.1 * cost, observe(after))

        _, (seen, torque, reward, next_seen) = jax.lax.scan(
            move, pendulums(key, episodes), noise_like(key, (HORIZON, episodes))
        )
        value = forward(p["critic"], seen)[..., 0]
        surprise = reward + 0.95 * forward(p["critic"], next_seen)[..., 0] - value
        _, advantage = jax.lax.scan(lambda later, now: (now + 0.85 * later,) * 2, 0 * value[0], surprise, reverse=True)
        moves = Experience(seen, torque, log_density(p, seen, torque), advantage, advantage + value)
        return jax.tree.map(lambda field: jax.lax.collapse(field, 0, 2), moves)

    def loss(p: Params, moves: Experience) -> jax.Array:
        ratio = jnp.exp(log_density(p, moves.seen, moves.torque) - moves.log_density)
        advantage = jax.nn.standardize(moves.advantage)
        objective = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        return jnp.mean(0.5 * (forward(p["critic"], moves.seen)[:, 0] - moves.target) ** 2 - objective)

    def score(optimizer: optax.GradientTransformation, steps: int, seed: Any) -> tuple[jax.Array, Any]:
        def iteration(carry: tuple[Params, Any], key: jax.Array) -> tuple[tuple[Params, Any], None]:
            moves, places = collect(carry[0], key), jnp.tile(jnp.arange(HORIZON * episodes), (epochs, 1))
            order = jax.random.permutation(jax.random.fold_in(key, 2), places, axis=1, independent=True)
            batches = jax.tree.map(lambda field: field[order.reshape(epochs * minibatches, -1)], moves)
            return jax.lax.scan(
                lambda c, batch: (descend(optimizer, lambda p: loss(p, batch), *c), None), carry, batches
            )

        actor_key, critic_key, key = jax.random.split(jax.random.key(seed), 3)
        *hidden, head = init_layers(actor_key, [3, 32, 32, 1])
        params = {
            "actor": [*hidden, optax.tree.scale(0.01, head)],
            "critic": init_layers(critic_key, [3, 32, 32, 1]),
            "log_spread": jnp.zeros(()),
        }
        keys = jax.random.split(key, max(steps // (epochs * minibatches), 1))
        (params, state), _ = jax.lax.scan(iteration, (params, optimizer.init(params)), keys)
        return episode_cost(lambda seen: forward(params["actor"], seen)[:, 0], pendulums(held_out_key(), 256)), state

    return Loop(score)


def q_learning(torques: tuple[float, ...] = (-1.0, 0.0, 1.0), refresh: int = 50) -> Loop:
    """Q-learning on random moves of the pendulum, against a copy of the network that is refreshed now and then."""
    choices = jnp.array(torques)

    def loss(p: Params, frozen: Params, key: jax.Array) -> jax.Array:
        state = pendulums(key, 32) * jnp.array([1, 6])
        after, cost = jax.vmap(swing, (None, 0), 1)(state, choices)
        target = cost + 0.9 * forward(frozen, observe(after), jax.nn.relu).min(axis=-1)
        return optax.huber_loss(forward(p, observe(state), jax.nn.relu), target).mean()

    def score(optimizer: optax.GradientTransformation, steps: int, seed: Any) -> tuple[jax.Array, Any]:
        def period(carry: tuple[Params, Any], keys: jax.Array) -> tuple[tuple[Params, Any], None]:
            frozen = carry[0]
            return jax.lax.scan(
                lambda c, key: (descend(optimizer, lambda p: loss(p, frozen, key), *c), None), carry, keys
            )

        init_key, key = jax.random.split(jax.random.key(seed))
        params = init_layers(init_key, [3, 48, 48, len(torques)])
        keys = jax.random.split(key, (max(steps // refresh, 1), refresh))
        (params, state), _ = jax.lax.scan(period, (params, optimizer.init(params)), keys)

        def greedy(seen: jax.Array) -> jax.Array:
            return choices[forward(params, seen, jax.nn.relu).argmin(axis=-1)]

        return episode_cost(greedy, pendulums(held_out_key(), 256)), state

    return Loop(score)


def evolution_strategy(pairs: int = 8, spread: float = 0.1) -> Loop:
    """A policy for the pendulum, whose gradient is estimated from the costs of pairs of perturbed copies."""

    def cost(p: Params, start: jax.Array) -> jax.Array:
        return episode_cost(lambda seen: forward(p, seen)[:, 0], start)

    def loss(p: Params, key: jax.Array, step: jax.Array) -> jax.Array:
        fixed, start = jax.lax.stop_gradient(p), pendulums(key, 4)

        def estimate(key: jax.Array) -> jax.Array:
            direction = optax.tree.random_like(key, fixed)
            ahead, behind = (cost(optax.tree.add_scale(fixed, s, direction), start) for s in (spread, -spread))
            along = optax.tree.vdot(direction, optax.tree.sub(p, fixed))  # zero, with the direction as its gradient
            return (ahead + behind) / 2 + (ahead - behind) / (2 * spread) * along

        return jax.vmap(estimate)(jax.random.split(jax.random.fold_in(key, 1), pairs)).mean()

    init = functools.partial(init_layers, widths=[3, 16, 1])
    return plain_loop(init, loss, lambda p: cost(p, pendulums(held_out_key(), 256)))


def gan(rows: int = 64) -> Loop:
    """A GAN for a noisy ring, with one optimiser for each player. The score is 0.05 + a sliced Wasserstein distance."""

    def real(key: jax.Array, rows: int) -> jax.Array:
        angle = 2 * np.pi * jax.random.uniform(key, (rows,))
        return 2 * jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1) + 0.2 * noise_like(key, (rows, 2))

    def fake(generator: Params, key: jax.Array, rows: int) -> jax.Array:
        return forward(generator, jax.random.normal(jax.random.fold_in(key, 2), (rows, 4)), jax.nn.leaky_relu)

    def doubt(critic: Params, x: jax.Array, sign: int = 1) -> jax.Array:
        return jax.nn.softplus(-sign * forward(critic, x, jax.nn.leaky_relu)).mean()

    def distance(generator: Params) -> jax.Array:
        angles = np.linspace(0, np.pi, 16, endpoint=False)
        samples = jnp.stack([real(held_out_key(), 2048), fake(generator, held_out_key(), 2048)])
        wanted, found = jnp.sort(samples @ np.stack([np.cos(angles), np.sin(angles)]), axis=1)
        return jnp.abs(wanted - found).mean()

    def score(optimizer: optax.GradientTransformation, steps: int, seed: Any) -> tuple[jax.Array, Any]:
        def turn(players: Any, key: jax.Array) -> tuple[Any, None]:
            (generator, critic), (first, second) = players, jax.random.split(key)
            true, forged = real(first, rows), fake(generator[0], first, rows)
            critic = descend(optimizer, lambda p: doubt(p, true) + doubt(p, forged, -1), *critic)
            generator = descend(optimizer, lambda p: doubt(critic[0], fake(p, second, rows)), *generator)
            return (generator, critic), None

        generator_key, critic_key, key = jax.random.split(jax.random.key(seed), 3)
        networks = init_layers(generator_key, [4, 32, 32, 2]), init_layers(critic_key, [2, 32, 32, 1])
        players = tuple((params, optimizer.init(params)) for params in networks)
        ((generator, generator_state), (_, critic_state)), _ = jax.lax.scan(turn, players, jax.random.split(key, steps))
        return 0.05 + distance(generator), (generator_state, critic_state)

    return Loop(score)


def annealed_vae(ramp: int = 1000, codes: int = 6) -> Loop:
    """A variational autoencoder of digits. The weight of its prior rises from 0 to 1, so its loss rises too."""
    images = jnp.asarray(load_digits().data) / 16

    def init(key: jax.Array) -> Params:
        encoder_key, decoder_key = jax.random.split(key)
        return {
            "encoder": init_layers(encoder_key, [64, 48, 2 * codes]),
            "decoder": init_layers(decoder_key, [codes, 48, 64]),
        }

    def loss(p: Params, key: jax.Array, step: Any, rows: int = 32) -> jax.Array:
        x = images[jax.random.randint(key, (rows,), 0, len(images))]
        mean, log_spread = jnp.split(forward(p["encoder"], x, jax.nn.relu), 2, axis=1)
        logits = forward(p["decoder"], mean + jnp.exp(log_spread) * noise_like(key, mean.shape), jax.nn.relu)
        misfit = 4 * jnp.sum(
            optax.sigmoid_binary_cross_entropy(logits, x) - jax.scipy.special.entr(x) - jax.scipy.special.entr(1 - x)
        )
        divergence = jnp.sum((mean**2 + jnp.exp(2 * log_spread) - 1) / 2 - log_spread)
        return (misfit + jnp.minimum(step / ramp, 1) * divergence) / rows

    return plain_loop(init, loss, lambda p: loss(p, held_out_key(), ramp, rows=4096))


def meta_learning(shots: int = 10) -> Loop:
    """MAML: a start from which one step of gradient descent fits a sine of any amplitude and phase."""

    def adapted_error(p: Params, key: jax.Array) -> jax.Array:
        amplitude, phase = jax.random.uniform(key, (2,)) * jnp.array([5, np.pi])
        shown, asked = jax.random.uniform(jax.random.fold_in(key, 1), (2, shots, 1), minval=-5, maxval=5)

        def error(p: Params, x: jax.Array) -> jax.Array:
            return jnp.mean((forward(p, x, jax.nn.relu) - amplitude * jnp.sin(x + phase)) ** 2)

        return error(optax.tree.add_scale(p, -0.01, jax.grad(error)(p, shown)), asked)

    def loss(p: Params, key: jax.Array, step: Any, sines: int = 4) -> jax.Array:
        return jax.vmap(adapted_error, (None, 0))(p, jax.random.split(key, sines)).mean()

    init = functools.partial(init_layers, widths=[1, 32, 32, 1])
    return plain_loop(init, loss, lambda p: loss(p, held_out_key(), 0, sines=512))


def clipped_adam(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))


HELD_OUT = {
    "PPO": Setting(ppo, clipped_adam, linear_decay, 1600, 0.006),
    "Q-learning": Setting(q_learning, optax.adam, constant, 2000, 0.003),
    "evolution strategy": Setting(evolution_strategy, optax.adam, constant, 400, 0.06),
    "GAN": Setting(gan, functools.partial(optax.adam, b1=0.5), linear_decay, 2000, 0.008),
    "VAE, annealed prior": Setting(annealed_vae, optax.adam, cosine, 2000, 0.04),
    "MAML": Setting(meta_learning, optax.adam, cosine, 2000, 0.02),
}
