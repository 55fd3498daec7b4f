"""Small multilayer perceptrons, stacked so that several run in one matrix product, and their optimiser.

At this size much of an update's time is PyTorch's cost per call. So all weights are views of one vector, which one Adam
step and one copy can serve. The batch is the last axis of all activations, so that operations over the few outputs,
such as a softmax, vectorise.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from learners.rl.policy import Weights

LAST_LAYER_SCALE = 0.1  # of its initial weights, so that all actions start with nearly equal scores


class Layer(NamedTuple):
    """An affine layer. In a stack of several networks, both tensors have an extra leading axis."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor  # (outputs, 1)


class Networks:
    """`count` ReLU perceptrons of the same shape, each with a target network: a copy that lags behind it.

    They map (batch, inputs) to (count, outputs, batch). A single one maps it to (outputs, batch).

    Args:
        sizes: Of the input, each hidden layer and the output.
        rng: It draws the initial weights.
    """

    def __init__(self, count: int, sizes: Sequence[int], rng: np.random.Generator) -> None:
        self.count = count
        self._sizes = sizes

        parameter_count = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
        self._vector = torch.zeros(count * parameter_count)
        self._layers = self._create_layer_views(self._vector)
        for weight, _ in self._layers:
            inputs = weight.shape[-1]
            weight.numpy()[:] = rng.uniform(-1, 1, weight.shape) / math.sqrt(inputs)  # as `torch.nn.Linear` does
        self._layers[-1].weight.mul_(LAST_LAYER_SCALE)

        self._target_vector = self._vector.clone()
        self._target_layers = self._create_layer_views(self._target_vector)
        self._parameters = [tensor.requires_grad_() for layer in self._layers for tensor in layer]
        self.optimiser = Adam(self._vector)

    def _create_layer_views(self, vector: Tensor) -> list[Layer]:
        """Return layers that share their memory with `vector`."""
        stack = () if self.count == 1 else (self.count,)
        layers = []
        rest = vector
        for inputs, outputs in itertools.pairwise(self._sizes):
            weight, rest = rest.tensor_split([self.count * inputs * outputs])
            bias, rest = rest.tensor_split([self.count * outputs])
            layers.append(Layer(weight.view(*stack, outputs, inputs).detach(), bias.view(*stack, outputs, 1).detach()))
        return layers

    def __call__(self, observations: Tensor) -> Tensor:
        """Return the outputs of the online networks for `observations`."""
        return self._forward(self._layers, observations)

    def evaluate_target(self, observations: Tensor) -> Tensor:
        """Return the outputs of the target networks for `observations`, with no gradient."""
        return self._forward(self._target_layers, observations)

    def _forward(self, layers: list[Layer], x: Tensor) -> Tensor:
        affine = torch.addmm if self.count == 1 else torch.baddbmm  # bias + weight @ x, in one call
        x = x.t() if self.count == 1 else x.t().expand(self.count, -1, -1)
        for weight, bias in layers[:-1]:
            x = affine(bias, weight, x).relu_()
        weight, bias = layers[-1]
        return affine(bias, weight, x)

    def take_gradient_step(self, loss: Tensor | Sequence[Tensor], learning_rate: float) -> None:
        """Take one Adam step at `learning_rate` on `loss`, or on the sum of several."""
        gradients = torch.autograd.grad(loss, self._parameters)
        self.optimiser.step(torch.cat([gradient.view(-1) for gradient in gradients]), learning_rate)

    def update_target(self) -> None:
        """Copy the online weights to the target networks."""
        self._target_vector.copy_(self._vector)

    def copy_policy_weights(self) -> Weights:
        """Return a copy of the weights of the first network, which acts, in the layout of a `Policy`."""
        arrays = [tensor.detach().numpy() for tensor in self._parameters]
        return [(array if self.count == 1 else array[0]).T.copy() for array in arrays]


class Adam:
    """Adam (Kingma and Ba) on one vector. `torch.optim` would spend over two seconds importing the compiler."""

    # 1 − β₁ and 1 − β₂, at their default values.
    MEAN_RATE = 0.1
    SQUARE_RATE = 0.001
    EPSILON_SQUARED = 1e-16  # added inside the root, where it also keeps slow denormal numbers away

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector
        self.mean = torch.zeros_like(vector)
        self.mean_square = torch.zeros_like(vector)
        self.steps = 0

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        """Update the vector in place at `learning_rate`. `gradient` is overwritten."""
        self.steps += 1
        self.mean.lerp_(gradient, self.MEAN_RATE)
        self.mean_square.lerp_(gradient.square_().add_(self.EPSILON_SQUARED), self.SQUARE_RATE)

        # Bias correction, since both means start at zero.
        mean_bias = 1 - (1 - self.MEAN_RATE) ** self.steps
        square_bias = 1 - (1 - self.SQUARE_RATE) ** self.steps
        step_size = learning_rate * (math.sqrt(square_bias) / mean_bias)
        self.vector.addcdiv_(self.mean, self.mean_square.sqrt(), value=-step_size)
