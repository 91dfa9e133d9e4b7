"""Run mlx-lm on folders, in a process of its own, since transformers behaves differently where it can import MLX.

python mlx_logits.py IDS.npy (FOLDER OUTPUT.npy)...
"""

import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

ids = mx.array(np.load(sys.argv[1]))
for folder, output in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
    model, _ = load_model(Path(folder))
    model.set_dtype(mx.float32)
    np.save(output, np.array(model(ids)))
