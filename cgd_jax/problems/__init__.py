"""The paper's toy losses, and a small network with data to train it on."""

from cgd_jax.problems.classifier import DigitsProblem
from cgd_jax.problems.data import Split, digits, minibatches
from cgd_jax.problems.network import accuracy, cross_entropy, init_mlp, mlp, squared_error
from cgd_jax.problems.toy import TOY_PROBLEMS, ToyProblem

__all__ = [
    "TOY_PROBLEMS",
    "DigitsProblem",
    "Split",
    "ToyProblem",
    "accuracy",
    "cross_entropy",
    "digits",
    "init_mlp",
    "minibatches",
    "mlp",
    "squared_error",
]
