"""A way to make and to feed each of Keras's layers, so that one which Keras adds is tested too."""

import inspect
import re

import numpy as np

from driving import keras

layers = keras.layers

# These are bases, or hold a model of another library.
_NOT_MADE = {"FlaxLayer", "InputLayer", "JaxLayer", "Layer", "TFSMLayer", "TorchModuleWrapper"}
_NOT_MADE |= {"Wrapper", "MaxNumBoundingBoxes"}  # The last takes only boxes.

# The value of each argument that has no default.
_NEEDED = {
    **dict.fromkeys(["filters", "head_dim", "key_dim", "kernel_size", "n", "num_heads"], 2),
    **dict.fromkeys(["num_query_heads", "output_dim", "output_size", "pool_size", "units"], 2),
    **dict.fromkeys(["factor", "rate", "scale", "stddev", "height_factor", "width_factor"], 0.3),
    **dict.fromkeys(["height", "width", "num_bins"], 4),
    "activation": "gelu",
    "dims": (2, 1),
    "input_dim": 9,
    "num_key_value_heads": 1,
    "target_shape": (-1, 2),
    "value_range": (0, 9),
}
_NOISY = {"dropout": 0.3, "recurrent_dropout": 0.3}  # for each layer that takes them

_SPECIAL = {
    "ActivityRegularization": lambda cls: cls(l1=0.01, l2=0.01),
    # Keras 3.16 traces every augmentation at each place, which takes fit() minutes by default.
    "AugMix": lambda cls: cls((0, 9), num_chains=1, chain_depth=1),
    "RandAugment": lambda cls: cls(num_ops=1),  # as for AugMix
    "Bidirectional": lambda cls: cls(layers.LSTM(2, return_sequences=True, **_NOISY)),
    "CategoryEncoding": lambda cls: cls(9, "count"),
    "Discretization": lambda cls: cls([2.0, 5.0], output_mode="one_hot"),
    "Dot": lambda cls: cls(-1, normalize=True),
    "EinsumDense": lambda cls: cls("abc,cd->abd", (4, 2), bias_axes="d"),
    "GroupNormalization": lambda cls: cls(3),
    "IntegerLookup": lambda cls: cls(vocabulary=[1, 2, 3], output_mode="multi_hot"),
    "Lambda": lambda cls: cls(keras.ops.tanh),
    # Decibels would be cut off by the loudest value of the whole batch.
    "MelSpectrogram": lambda cls: cls(8, 4, num_mel_bins=3, power_to_db=False),
    "Normalization": lambda cls: cls(mean=4.0, variance=4.0),
    "Pipeline": lambda cls: cls([layers.Rescaling(0.5), layers.Dropout(0.3)]),
    "RNN": lambda cls: cls(layers.GRUCell(2), go_backwards=True),
    "RandomColorJitter": lambda cls: cls((0, 9), 0.3, 0.3, 0.3, 0.3),
    "RandomCrop": lambda cls: cls(4, 4),
    "RandomPosterization": lambda cls: cls(4, (0, 9)),
    "RandomShear": lambda cls: cls(0.3, 0.3),
    "STFTSpectrogram": lambda cls: cls(frame_length=8, frame_step=4),
    "Solarization": lambda cls: cls(0.3, 0.3, (0, 9)),
    "SpectralNormalization": lambda cls: cls(layers.Dense(2)),
    "StackedRNNCells": lambda cls: cls([layers.LSTMCell(2, **_NOISY), layers.GRUCell(2)]),
    "StringLookup": lambda cls: cls(vocabulary=["1 a", "2 a"]),
    "TextVectorization": lambda cls: cls(vocabulary=list("123a"), output_sequence_length=3),
    "TimeDistributed": lambda cls: cls(keras.Sequential([layers.Dense(2), layers.Dropout(0.3)])),
}

# The shape of a row and its type, for the first pattern that a layer's name has.
_INPUTS = {
    "ConvLSTM1D": ((2, 4, 3), "float32"),
    "ConvLSTM2D": ((2, 3, 3, 3), "float32"),
    "ConvLSTM3D": ((2, 3, 3, 3, 3), "float32"),
    "3D": ((4, 4, 4, 3), "float32"),
    "2D|Rand|Mix|Mosaic|Contrast|Crop$|Equalization|Resizing|Solarization": ((8, 8, 3), "float32"),
    "Embedding|CategoryEncoding|IntegerLookup|Hashing": ((4,), "int32"),
    "HashedCrossing": ((1,), "int32"),
    "StringLookup|Text": ((1,), "string"),
    "RepeatVector": ((4,), "float32"),
    "MelSpectrogram": ((32,), "float32"),
    "STFT": ((32, 1), "float32"),
    "": ((4, 3), "float32"),
}
_TAKE_A_LIST = "Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract|(Additive)?Attention"

NAMES = sorted(
    {
        cls.__name__: name
        for name, cls in inspect.getmembers(layers, inspect.isclass)
        if issubclass(cls, layers.Layer) and name not in _NOT_MADE
    }.values()
)


def input_of(name):
    name = getattr(layers, name).__name__
    return next(value for pattern, value in _INPUTS.items() if re.search(pattern, name))


def rows_for(name, count, rng):
    shape, dtype = input_of(name)
    values = rng.uniform(0, 9, (count, *shape))
    if dtype == "string":
        return np.char.add(values.astype(int).astype(str), " a").astype(object)
    return values.astype(dtype)


def applied(name, x):
    """The output of a new layer of that name."""
    cls = getattr(layers, name)
    if name in _SPECIAL:
        layer = _SPECIAL[name](cls)
    else:
        parameters = inspect.signature(cls).parameters.values()
        needed = {
            p.name: _NEEDED[p.name]
            for p in parameters
            if p.default is p.empty and p.name in _NEEDED
        }
        layer = cls(**needed, **{p.name: _NOISY[p.name] for p in parameters if p.name in _NOISY})
    if "Cell" in name:
        return layers.RNN(layer, return_sequences=True)(x)
    if re.fullmatch(_TAKE_A_LIST, name):
        return layer([x, layers.Rescaling(-0.5, 3)(x)])
    if name == "Equalization":  # Called on a symbolic tensor, it returns that very tensor.
        return layers.Lambda(lambda images: layer(images, training=True), x.shape[1:])(x)
    if name == "HashedCrossing":
        return layer((x, x))
    return layer(x, x, use_causal_mask=True) if name.endswith("Attention") else layer(x)
