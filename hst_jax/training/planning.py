"""Making a run's plan: gathering what it depends on, and saying what it is."""

from collections.abc import Collection

import jax

from hst_jax.config.hardware import size_of_hardware
from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.data.dataset import Dataset
from hst_jax.data.facts import measure
from hst_jax.data.planner import make_plan
from hst_jax.data.planner.draft import Draft
from hst_jax.runs.weights import load_weights


def planned(settings: Settings, still_open: Collection[str], dataset: Dataset) -> Draft:
    named_size = settings.basis[1]
    earlier = load_weights(settings.init_from) if settings.init_from else None
    axis = None if "plan.axis" in still_open else settings.plan.axis
    draft = Draft(
        measure(dataset.splits["train"], axis),
        settings,
        fixed=settings.flat().keys() - set(still_open),
        size=named_size if named_size in ("cpu", "gpu") else size_of_hardware(),
        devices=jax.device_count(),
        earlier_model=earlier.model if earlier else None,
        earlier_plan=earlier.plan if earlier else None,
    )
    make_plan(draft)
    say("\n  ".join(["The plan, of which you can set any key:", *draft.settings.reasons]))
    return draft
