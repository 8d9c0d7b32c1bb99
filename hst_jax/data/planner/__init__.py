"""The plan: from the data's facts, the budget and the keys that the user set, to all other keys."""

from hst_jax.data.planner.draft import Draft
from hst_jax.data.planner.intensity import choose_intensity
from hst_jax.data.planner.model import choose_model, shape_unet
from hst_jax.data.planner.recipe import choose_flips, choose_length
from hst_jax.data.planner.view import choose_slices, choose_view


def make_plan(draft: Draft) -> None:
    """Each decision reads what the earlier ones, or the user, have set."""
    choose_model(draft)
    choose_view(draft)
    choose_intensity(draft)
    if draft.facts.is_volume:
        choose_slices(draft)
    if draft.is_unet:
        shape_unet(draft)
    choose_flips(draft)
    choose_length(draft)
