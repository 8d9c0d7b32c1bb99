"""Augmented images a second from prepared data. The one argument is Kvasir-SEG's folder."""

import sys
import time

from hst_jax.config.augmentation import Augmentation
from hst_jax.config.data import DataSettings
from hst_jax.config.plan import Plan
from hst_jax.data.dataset import load_dataset
from hst_jax.data.pipeline import training_batches
from hst_jax.data.prepare import prepare
from hst_jax.data.sampling import Sampler

if __name__ == "__main__":
    settings = DataSettings(source="kvasir", root=sys.argv[1], size=352)
    plan = Plan(shape=(352, 352))
    source = prepare(load_dataset(settings), settings, plan)["train"]
    batches = training_batches(Sampler(source, plan, Augmentation()), 0, 16, range(201), range(16))
    next(batches)
    started = time.perf_counter()
    images = sum(len(batch["image"]) for batch in batches)
    print(f"{images / (time.perf_counter() - started):.0f} images a second at 352 px")
