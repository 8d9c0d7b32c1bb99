"""Every key of a config but the model's, with its default.

A `train` key that is added defaults to how runs behaved without it: stored runs are read that way.
"""

import dataclasses
from typing import Any

from hst_jax.config.data import DataSettings


def default_values() -> dict[str, Any]:
    return {
        "name": "",
        "presets": (),
        "seed": 0,
        "init_from": "",  # an earlier run, or its weights
        "data": dataclasses.asdict(DataSettings()),
        "augment": {
            "flip_horizontal": True,
            "flip_vertical": True,
            "quarter_turns": True,
            "probability": 0.7,  # of the warp, and apart from it of the change of colour
            "rotation": 30.0,  # degrees
            "scale": 0.25,
            "shift": 0.1,  # share of the side
            "brightness": 0.2,
            "contrast": 0.2,
            "saturation": 0.2,
            "hue": 0.02,  # share of the colour circle
        },
        "train": {
            "epochs": 200,
            "steps": 0,  # overrides epochs
            "batch_size": 16,
            "learning_rate": 1e-4,
            "pretrained_rate": 1.0,  # share of the learning rate that pretrained layers get
            "level_rates": (),  # further shares for the pretrained encoder's levels; 0 freezes one
            "beta1": 0.9,
            "beta2": 0.999,
            "weight_decay": 1e-2,
            "warmup": 0.05,  # share of the run
            "schedule": "cosine",  # of the decay after the warm-up
            "clip_norm": 1.0,
            "loss": "structure",
            "validations": 50,  # evenly spaced, the last at the last step
            "pod_devices": 0,  # the device count that the `pod` preset scaled the recipe for
        },
        # These three sections say only how a run executes, and may change when it resumes.
        "compute": {
            "precision": "auto",
            "sharding": "data",
            "micro_batches": 0,  # 0: from the device's memory
            "remat": "auto",
            "memory_gib": 0.0,  # of one device; 0: ask it
        },
        "checkpoint": {"every_steps": 250, "keep": 2},
        "log": {"every_steps": 50},
    }
