"""Builds the optimizers, and assigns each parameter to Muon or to AdamW."""

from torch import Tensor
from torch.optim import AdamW, Optimizer

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.training.config.recipe import Recipe
from dragoman.zoo.training.optim.muon import Muon

# Static loss scaling. Autocast runs cuDNN's LSTM in float16, in which one token's gradient would
# underflow. Both optimizers are invariant to the scale of the gradients, so it is never undone.
GRADIENT_SCALE = 1024
ADAMW_EPSILON = 1e-8


def build_optimizers(
    model: Architecture, recipe: Recipe, uses_mixed_precision: bool
) -> list[Optimizer]:
    """Return AdamW, followed by Muon for the hidden layers' matrices if the recipe enables it.

    Parameters with one axis, such as biases, have no weight decay.
    """
    config = recipe.optimizer
    muon_parameters: list[Tensor] = []
    decayed_parameters: list[Tensor] = []
    undecayed_parameters: list[Tensor] = []
    for parameter in model.parameters():
        is_matrix = parameter.ndim == 2 and min(parameter.shape) > 1
        if config.muon and is_matrix and parameter is not model.embedding.weight:
            muon_parameters.append(parameter)
        elif parameter.ndim > 1:
            decayed_parameters.append(parameter)
        else:
            undecayed_parameters.append(parameter)
    adamw = AdamW(
        [
            {"params": decayed_parameters, "weight_decay": config.adamw_weight_decay},
            {"params": undecayed_parameters, "weight_decay": 0.0},
        ],
        lr=recipe.schedule.rate,
        betas=config.adamw_betas,
        eps=GRADIENT_SCALE * ADAMW_EPSILON,
        fused=True,
    )
    if not muon_parameters:
        return [adamw]
    muon = Muon(
        muon_parameters,
        lr=recipe.schedule.rate,
        momentum=config.muon_momentum,
        weight_decay=config.muon_weight_decay,
        uses_mixed_precision=uses_mixed_precision,
    )
    return [adamw, muon]
