"""Plain Keras `fit` on patches in memory: print the second epoch's seconds, and save the trained weights."""

import sys
import time
from pathlib import Path

import keras
import numpy as np

folder, batch_size, ends = Path(sys.argv[1]), int(sys.argv[2]), []
network, patches = keras.saving.load_model(folder / "network.keras"), np.load(folder / "patches.npz")
network.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
network.fit(patches["pixels"], patches["classes"], batch_size, epochs=2, verbose=0, callbacks=[clock])
network.save_weights(folder / "trained.weights.h5")
print(ends[1] - ends[0])
