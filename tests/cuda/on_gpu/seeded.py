"""Large weights do not travel. A library has holes in their place, which are filled from seeds."""

from typing import NamedTuple

import numpy as np


class Weights(NamedTuple):
    seed: int
    size: int
    spread: float
    """Their standard deviation."""

    def values(self):
        """Uniform numbers take no library function, so they are the same on every machine."""
        centred = np.random.default_rng(self.seed).random(self.size, np.float32) - np.float32(0.5)
        return centred * np.float32(self.spread * 12**0.5)


def cut_out(image, candidates):
    """Zero those weights that a library's bytes hold, in order, and give the holes."""
    holes, start = [], 0
    for weights in candidates:
        data = weights.values().tobytes()
        if (offset := image.find(data, start)) >= 0:
            start = offset + len(data)
            image[offset:start] = bytes(len(data))
            holes.append((offset, tuple(weights)))
    return holes


def fill(image, holes):
    for offset, fields in holes:
        data = Weights(*fields).values().tobytes()
        image[offset : offset + len(data)] = data
