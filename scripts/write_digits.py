"""Writes models/digits/data.safetensors from scikit-learn's copy of the UCI handwritten digits."""

import numpy as np
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

digits = load_digits()
save_file(
    {"images": digits.data.astype(np.uint8), "labels": digits.target.astype(np.uint8)},
    "models/digits/data.safetensors",
    {
        "scale": str(1 / 16),
        "source": "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, 1998. CC BY 4.0.",
    },
)
