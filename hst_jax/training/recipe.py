"""From a run's settings to its Trainer."""

import functools
import inspect

import flax.linen as nn
from jax.sharding import Mesh

from hst_jax import losses, sharding
from hst_jax.config.checks import LOSSES, OWN_LOSS
from hst_jax.config.settings import Settings
from hst_jax.errors import UserError
from hst_jax.labels import IGNORE
from hst_jax.models.base import SegmentationModel
from hst_jax.models.pretrained import ParamPath
from hst_jax.models.registry import build_model, describe
from hst_jax.training.optimizer import make_optimizer, rate_share
from hst_jax.training.step import Trainer


def make_trainer(
    settings: Settings,
    classes: int,
    mesh: Mesh,
    model: nn.Module | None = None,
    loss: losses.Loss | None = None,
) -> Trainer:
    """`model` and `loss` are the user's own, where the settings stand for such."""
    compute = settings.compute
    built = build_model(settings.model, classes, own=model)
    if isinstance(built, SegmentationModel):
        dtype = sharding.compute_dtype(compute.precision, built)
        built = built.clone(dtype=dtype, remat=compute.remat == "on")

    def share(path: ParamPath) -> float:
        is_ours = isinstance(built, SegmentationModel)
        return rate_share(settings.train, built.pretrained_depth(path) if is_ours else None)

    loss = named_loss(settings.train.loss, loss)
    return Trainer(
        built,
        make_optimizer(settings.train, share),
        settings.full_plan.input_shape,
        functools.partial(loss, ignore=IGNORE) if can_ignore(loss) else loss,  # type: ignore[call-arg]
        sharding=compute.sharding,
        micro_batches=max(compute.micro_batches, 1),
        seed=settings.seed,
        frozen=lambda path: share(path) == 0,
        # Accelerators round float32 products to fewer bits, unless told not to.
        matmul_precision="highest" if compute.precision == "float32" else None,
        bounded_updates=True,
        length=settings.train.steps,
        mesh=mesh,
    )


def name_of_loss(loss: losses.Loss) -> str:
    """What `train.loss` says of a function that the user gave."""
    if not callable(loss):
        raise UserError(f"loss= takes a function, such as losses.dice_ce, not {loss!r}.")
    ours = (name for name in LOSSES if loss is getattr(losses, name))
    return next(ours, OWN_LOSS + describe(loss))


def named_loss(name: str, own: losses.Loss | None) -> losses.Loss:
    if own is None and name.startswith(OWN_LOSS):
        raise UserError(
            f"This run has a loss of its own, {name.removeprefix(OWN_LOSS)}, and stores no code. "
            "In Python, pass that function as loss= to hst_jax.resume."
        )
    return own or getattr(losses, name)


def can_ignore(loss: losses.Loss) -> bool:
    return "ignore" in inspect.signature(loss).parameters
