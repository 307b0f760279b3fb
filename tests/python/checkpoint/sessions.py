"""An unseeded script that trains several kinds of model. Arguments: a folder, and the epochs."""

import json
import sys
from pathlib import Path

import numpy as np

from checkpointed import Adam, run
from driving import keras

layers, rng = keras.layers, np.random.default_rng(1)
IMAGES, IDS = rng.uniform(size=(24, 8, 8, 3)), rng.integers(0, 9, (24, 5)).astype("int32")
LABELS = rng.integers(0, 2, 24).astype("int32")


class Sampling(layers.Layer):
    def call(self, x):
        return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds)

    def build(self, shape):
        self.seeds = keras.random.SeedGenerator()


def images():
    noise = layers.RandomFlip(), layers.RandomZoom(0.2), layers.RandomContrast(0.2)
    convolution = layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()
    return IMAGES, [*noise, *convolution, layers.MaxPooling2D(), layers.Flatten()]


def text():
    recurrent = layers.Bidirectional(layers.LSTM(3, dropout=0.2, return_sequences=True))
    return IDS, [layers.Embedding(9, 4, mask_zero=True), recurrent, layers.GRU(2), Sampling()]


def half_precision():
    halves = [layers.Dense(8, "gelu", dtype="mixed_float16") for _ in range(3)]
    return IMAGES, [layers.Flatten(), layers.GaussianNoise(0.1), *halves]


def train(parts, folder, epochs):
    x, middle = parts()
    inputs = keras.Input(x.shape[1:], dtype="int32" if x is IDS else "float32")
    model = keras.Sequential([inputs, *middle, layers.Dense(1, "sigmoid")])
    metrics = ["accuracy", keras.metrics.AUC()]
    model.compile(Adam(clipnorm=1.0), keras.losses.BinaryCrossentropy(), metrics=metrics)
    validation = {"kind": "arrays", "value": [x, LABELS]}
    given = {"epochs": epochs, "devices": 1 + epochs % 2, "validation": validation, "seed": None}
    outcome = run(model, folder / parts.__name__, (x, LABELS), **given)
    error = outcome.get("error", {}).get("message")
    return error or [outcome["steps"], int(model.optimizer.iterations)]


if __name__ == "__main__":
    folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
    kinds = images, text, half_precision
    print(json.dumps({parts.__name__: train(parts, folder, epochs) for parts in kinds}))
