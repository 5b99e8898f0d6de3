"""A small network that learns the digits from minibatches."""

import jax

from cgd_jax.problems.data import Split, digits, minibatches
from cgd_jax.problems.network import Layers, accuracy, cross_entropy, init_mlp, mlp
from cgd_jax.problems.optimizers import named_optimizer
from cgd_jax.run import Run


class DigitsProblem:
    """A 64-width-10 tanh network with cross-entropy loss on `digits()`, ready to sweep.

    Pass its `make_run` to `sweep`, and observe its `held_out_accuracy`.
    """

    def __init__(self) -> None:
        self.train, self.held_out = digits()

    def make_run(
        self,
        eta: float = 0.1,
        k: float = 0.0,
        seed: int = 0,
        optimizer: str = "cgd",
        width: int = 32,
        batch_size: int = 32,
    ) -> Run:
        """The seed sets both the initial weights and the batches."""
        weights_key, batch_key = jax.random.split(jax.random.key(seed))
        layers = init_mlp(weights_key, [self.train.x.shape[1], width, 10])
        batch_fn = minibatches(self.train, batch_size)
        return Run(_loss, layers, named_optimizer(optimizer, eta, k), batch_fn=batch_fn, key=batch_key)

    def held_out_accuracy(self, run: Run) -> jax.Array:
        """The accuracy on the rows that training never sees."""
        return accuracy(mlp(run.params, self.held_out.x), self.held_out.labels)


def _loss(layers: Layers, batch: Split) -> jax.Array:
    return cross_entropy(mlp(layers, batch.x), batch.labels)
