"""A basis for a first 3 x 3 convolution in which every direction has a photograph's variance.

High frequencies have 1% of the amplitude of brightness, so a standard kernel learns them slowly.
"""

import numpy as np
from scipy.fft import dct

# Standard deviations in COCO's images, by the sum of the two frequencies, and by color axis.
_STD_BY_FREQUENCY = np.array([1.36, 0.2, 0.088, 0.045, 0.028])
_STD_BY_COLOR_AXIS = np.array([1.0, 0.22, 0.13])
_MIN_STD = 0.015  # four gray levels; amplifying weaker signals would help an attacker


def _build_basis() -> np.ndarray:
    cosines = dct(np.eye(3), norm="ortho")  # the color axes: gray, red minus blue, excess green
    std = _STD_BY_FREQUENCY[np.add.outer(range(3), range(3))][..., None] * _STD_BY_COLOR_AXIS
    return np.kron(np.kron(cosines, cosines), cosines) / np.hypot(std, _MIN_STD).ravel()


BASIS = _build_basis().astype(np.float32)  # [27 kernel entries, 27 directions]
