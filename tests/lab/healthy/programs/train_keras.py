"""Trains a CNN with Keras on JAX, with validation after each epoch."""

import os

import numpy as np
from common import dice, running

os.environ["KERAS_BACKEND"] = "jax"
import keras

layers = [keras.layers.Conv2D(width, 3, 2, activation="relu") for width in (32, 64, 128)]
model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(10, activation="softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
images, labels = np.random.rand(8000, 48, 48, 3).astype("float32"), np.random.randint(10, size=8000)
stop = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda *_, **__: setattr(model, "stop_training", not running())
)
model.fit(images, labels, dice.choice([64, 128]), epochs=10**6, validation_split=0.1, callbacks=[stop], verbose=2)
