"""Each model's parameters and forward FLOPs for one image. Nothing is run or downloaded."""

import jax

import hst_jax
from hst_jax.config.presets import ABLATIONS_OF, MODELS
from hst_jax.models.calling import initial_variables
from hst_jax.models.registry import build_model


def measure(presets: str) -> str:
    config = hst_jax.get_config(f"kvasir:{presets}")
    model = build_model(config.model.to_dict(), classes=2)
    variables = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))
    image = jax.ShapeDtypeStruct((1, config.data.size, config.data.size, 3), "float32")
    flops = jax.jit(model.apply).lower(variables, image).cost_analysis()["flops"]
    parameters = sum(array.size for array in jax.tree.leaves(variables))
    return f"| `{presets}` | {config.data.size} | {parameters / 1e6:.1f} | {flops / 1e9:.1f} |"


if __name__ == "__main__":
    print("| Presets | Size, px | Parameters, M | GFLOPs |\n|---|---|---|---|")
    ablations = [f"{m},{name}" for m in ("hst_mrf", "mt_unet") for name in ABLATIONS_OF[m]]
    for presets in (*MODELS, *(f"{model},cpu" for model in MODELS), *ablations):
        print(measure(presets), flush=True)
