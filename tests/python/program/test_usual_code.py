"""The custom code that users commonly write is proven, and so keeps every replica."""

import numpy as np
import pytest
import tf_keras

from driving import ROWS, assert_same_answer, dense, fit, keras, regression, tf

layers, ops, random = keras.layers, keras.ops, keras.random


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = random.SeedGenerator(1)

    def call(self, mean, log_variance):
        shape = ops.shape(mean)[0], ops.shape(mean)[1]
        return mean + ops.exp(log_variance / 2) * random.normal(shape, seed=self.seeds)


VAE_LOSSES = {
    "two means": lambda errors, kl: ops.mean(ops.sum(errors, 1)) + ops.mean(ops.sum(kl, 1)),
    "sums over the rows": lambda errors, kl: (
        (ops.sum(errors) + ops.sum(kl)) / ops.cast(ops.shape(kl)[0], "float32")
    ),
    "a mean added to rows": lambda errors, kl: ops.mean(4 * ops.mean(errors) + ops.sum(kl, 1)),
}


@pytest.mark.parametrize("loss", VAE_LOSSES)
def test_a_variational_autoencoder(loss):
    class Vae(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
            self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(4, "sigmoid")])
            self.sampling, self.kl = Sampling(), keras.metrics.Mean(name="kl")
            self.built = True
            self.compile("sgd")

        def train_step(self, data):
            with tf.GradientTape() as tape:
                mean, log_variance = ops.split(self.encoder(data[0]), 2, axis=1)
                restored = self.decoder(self.sampling(mean, log_variance))
                kl = -(1 + log_variance - ops.square(mean) - ops.exp(log_variance)) / 2
                total = VAE_LOSSES[loss](
                    ops.binary_crossentropy(ops.sigmoid(data[0]), restored), kl
                )
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(total, weights), weights, strict=True))
            self.kl.update_state(kl)
            return {"kl": self.kl.result(), "total": total}

    assert_same_answer(Vae, regression(), 3)


class Adversarial(keras.Model):
    def __init__(self, *middle):
        super().__init__()
        forging = layers.Dense(5), layers.BatchNormalization(), layers.Dense(4)
        self.forger = keras.Sequential([keras.Input((2,)), *forging])
        judging = layers.Dense(3, "tanh"), *middle, layers.Dropout(0.3), layers.Dense(1)
        self.critic = keras.Sequential([keras.Input((4,)), *judging])
        self.critic_optimizer = keras.optimizers.SGD(0.05)
        self.seeds = random.SeedGenerator(1)
        self.entropy = keras.losses.BinaryCrossentropy(from_logits=True)
        self.built = True
        self.compile(keras.optimizers.SGD(0.05))

    def forged(self, rows):
        return self.forger(random.normal((rows, 2), seed=self.seeds), training=True)

    def train_step(self, data):
        real, rows = data[0], ops.shape(data[0])[0]
        with tf.GradientTape() as tape:
            critic_loss = self.critic_loss(real, self.forged(rows), rows)
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)
        with tf.GradientTape() as tape:
            loss = self.entropy(ops.zeros((rows, 1)), self.critic(self.forged(rows)))
        weights = self.forger.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"critic": critic_loss, "forger": loss}


@pytest.mark.in_full
@pytest.mark.parametrize("entropy", [keras.losses.Hinge(), None], ids=["coupled", "by rows"])
def test_a_gan_that_judges_forged_and_real_rows_together(entropy):
    class Gan(Adversarial):
        def critic_loss(self, real, forged, rows):
            labels = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))])
            labels += 0.05 * random.uniform(ops.shape(labels), seed=self.seeds)
            scores = self.critic(ops.concatenate([forged, real]), training=True)
            gap = ops.mean(ops.square(scores[:rows] - scores[rows:]))
            return (entropy or self.entropy)(labels, scores) + gap

    assert_same_answer(lambda: Gan(layers.BatchNormalization()), regression(), 3, 1e-4)


def test_a_gan_with_a_penalty_on_gradients():
    class Gan(Adversarial):
        def critic_loss(self, real, forged, rows):
            between = real + random.uniform((rows, 1), seed=self.seeds) * (forged - real)
            with tf.GradientTape() as tape:
                tape.watch(between)
                scores = self.critic(between)
            slopes = ops.sqrt(ops.sum(ops.square(tape.gradient(scores, [between])[0]), 1))
            distance = ops.mean(self.critic(forged)) - ops.mean(self.critic(real))
            return distance + ops.mean(ops.square(slopes - 1))

    assert_same_answer(Gan, regression(), 3)


class Block(layers.Layer):
    """Attention by hand and by Keras, with a class token, positions, masks and stochastic depth."""

    def build(self, shape):
        self.token = self.add_weight((1, 1, 4))
        self.positions = layers.Embedding(9, 4)
        self.projection, self.feed = layers.Dense(12), layers.Dense(4, "swish")
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.2)
        self.norm, self.seeds = layers.LayerNormalization(), random.SeedGenerator(1)

    def call(self, x, ids):
        rows, length = ops.shape(x)[:2]
        x += self.positions(ops.arange(length))
        heads = ops.transpose(ops.reshape(self.projection(x), (rows, -1, 3, 2, 2)), (2, 0, 3, 1, 4))
        scores = ops.matmul(heads[0], ops.swapaxes(heads[1], -1, -2))
        causal = ops.cast(ops.arange(length)[:, None] >= ops.arange(length), "int32")
        mask = ops.tile(causal[None], (rows, 1, 1))
        mask = ops.minimum(mask, ops.cast(ids[:, None, :] > 0, "int32"))
        weights = ops.softmax(ops.where(mask[:, None] > 0, scores, -1e9))
        mixed = ops.reshape(ops.swapaxes(weights @ heads[2], 1, 2), (rows, length, 4))
        x = self.norm(x + mixed + self.attention(x, x, attention_mask=mask))
        kept = ops.floor(0.7 + random.uniform((rows, 1, 1), seed=self.seeds))
        x += kept * ops.reshape(self.feed(ops.reshape(x, (-1, 4))), (rows, length, 4))
        last = ops.take_along_axis(x, ops.argmax(ids, 1)[:, None, None], 1)
        return ops.concatenate([ops.tile(self.token, (rows, 1, 1)), last, x], 1)[:, :3]

    def compute_output_shape(self, x_shape, ids_shape=None):
        return None, 3, 4


def sequences():
    """Of a length that differs from batch to batch, and padded with zeros."""
    rng = np.random.default_rng(2)
    return [
        (
            rng.integers(1, 9, (n, 3 + n % 3))
            * (np.arange(3 + n % 3) < rng.integers(2, 6, (n, 1))),
            y,
        )
        for n, (_, y) in zip(ROWS, regression(), strict=True)
    ]


def on_sequences(middle, mask_zero=True):
    def build():
        ids = keras.Input((None,), dtype="int64")
        hidden = middle(layers.Embedding(9, 4, mask_zero=mask_zero)(ids), ids)
        model = keras.Model(ids, layers.Dense(2)(layers.GlobalAveragePooling1D()(hidden)))
        model.compile(keras.optimizers.SGD(0.05), "mse")
        model(sequences()[0][0])  # Attention chooses its first weights when it is first called.
        return model

    return build


def test_a_transformer_block():
    assert_same_answer(on_sequences(lambda x, ids: Block()(x, ids), False), sequences(), 3)


class NoisyCell(layers.Layer):
    """Draws in every turn of the loop."""

    state_size = 3

    def build(self, shape):
        self.dense, self.noise = layers.Dense(3, "tanh"), layers.Dropout(0.3)
        self.dense.build((None, shape[-1] + 3))

    def call(self, x, states, training=False):
        state = self.dense(self.noise(ops.concatenate([x, states[0]], -1), training=training))
        return state, [state]


@pytest.mark.in_full
def test_masked_layers_on_sequences_of_any_length():
    def middle(x, _):
        x = layers.Bidirectional(layers.GRU(2, return_sequences=True, dropout=0.2))(x)
        x = layers.BatchNormalization()(layers.Dense(4, "relu")(x))
        x = layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x, use_causal_mask=True)
        x = layers.GroupQueryAttention(2, 2, 1)(x, x) + layers.SpatialDropout1D(0.3)(x)
        x = layers.RNN(NoisyCell(), return_sequences=True)(layers.Attention()([x, x]))
        return layers.Conv1D(2, 2, padding="causal", dilation_rate=2)(x)

    assert_same_answer(on_sequences(middle), sequences(), 3, 1e-4)


def test_a_layer_for_each_time_step_is_shown_a_length_that_does_not_vary():
    build = on_sequences(lambda x, _: layers.TimeDistributed(layers.Dense(3, "tanh"))(x))
    assert_same_answer(build, [(x[:, :3], y) for x, y in sequences()], 2)


def test_lora_by_keras_and_by_hand():
    class Lora(layers.Layer):
        def build(self, shape):
            self.frozen, self.down = layers.Dense(6, trainable=False), layers.Dense(1)
            self.up, self.noise = layers.EinsumDense("ab,bc->ac", 6), layers.Dropout(0.1)

        def call(self, x):
            return self.frozen(x) + 2 * self.up(self.down(self.noise(x)))

    def build():
        model = dense(Lora())
        model.layers[1].enable_lora(2)
        model.compile("sgd", "mse")
        return model

    assert_same_answer(build, regression(), 3)


@tf.custom_gradient
def reversed_gradient(x):
    return x * 1, lambda dy: -tf.clip_by_value(dy, -0.02, 0.02)


def logits(x):
    return ops.reshape(ops.repeat(x, 2, axis=0), (-1, 12))


ROW_WISE = {
    "uniform of doubles": lambda x, s: ops.cast(
        random.uniform(ops.shape(x), dtype="float64", seed=s), "float32"
    ),
    "normal of halves": lambda x, s: ops.cast(
        random.normal(ops.shape(x), dtype="float16", seed=s), "float32"
    ),
    "whole numbers": lambda x, s: ops.cast(
        random.randint((ops.shape(x)[0], 1), 0, 3, seed=s), "float32"
    ),
    "truncated": lambda x, s: random.truncated_normal(ops.shape(x), seed=s),
    "rows last": lambda x, s: ops.transpose(random.normal((6, ops.shape(x)[0]), seed=s)),
    "one for all rows": lambda x, s: random.normal((6,), seed=s),
    "categorical": lambda x, s: ops.cast(random.categorical(logits(x), 6, seed=s), "float32") / 9,
    "gamma": lambda x, s: random.gamma(ops.shape(x), 2 + x, seed=s),
    "beta": lambda x, s: random.beta(ops.shape(x), 2.0, 3.0, seed=s),
    "binomial": lambda x, s: random.binomial(
        ops.shape(x), 2.0, ops.stop_gradient(ops.sigmoid(x)), seed=s
    ),
    "a fixed seed": lambda x, s: random.dropout(x, 0.5, seed=3),
    "a gradient of its own": lambda x, s: reversed_gradient(x),
    "recomputed": lambda x, s: tf.recompute_grad(lambda x: tf.sin(x))(x),
    "map over columns": lambda x, s: ops.transpose(ops.vectorized_map(ops.sin, ops.transpose(x))),
    "map_fn": lambda x, s: tf.map_fn(lambda row: row / tf.norm(row), x),
    "vectorized_map": lambda x, s: ops.vectorized_map(lambda row: row - ops.mean(row), x),
}


def test_every_kind_of_noise_and_of_code_that_goes_row_by_row():
    class Each(layers.Layer):
        def __init__(self, function, name):
            super().__init__(name=name.replace(" ", "_"))
            self.function, self.seeds = function, random.SeedGenerator(1)

        def call(self, x):
            return ops.tanh(x + self.function(x, self.seeds) / 2)

        def compute_output_shape(self, shape):
            return shape

    def build():
        return dense(*(Each(function, name) for name, function in ROW_WISE.items()))

    assert_same_answer(build, regression(), 3)


def test_a_metrics_result_in_the_loss_leaves_out_spare_rows():
    class Tracked(layers.Layer):
        def build(self, shape):
            self.size = keras.metrics.Mean(name="size")

        def call(self, x):
            self.size.update_state(ops.abs(x))
            return x / self.size.result()

    assert_same_answer(lambda: dense(Tracked()), regression((5, 1, 2, 4)), 3)


def test_text_with_a_standardisation_of_its_own():
    def build(**settings):
        vectorise = layers.TextVectorization(
            standardize=lambda text: tf.strings.regex_replace(tf.strings.lower(text), "!", ""),
            vocabulary=list("abc"),
            **settings,
        )
        embedding = layers.Embedding(5, 2), layers.GlobalAveragePooling1D()
        model = keras.Sequential([keras.Input((1,), dtype="string"), vectorise, *embedding])
        model.compile("sgd", "mse")
        return model

    words = np.array(["A! b", "b c a a", "c", "a", "c c", "x", "a b", "b"], object)[:, None]
    batches = [(words[: len(y)], y) for _, y in regression()]
    assert_same_answer(lambda: build(output_sequence_length=3), batches, 2)
    # Without a length, each row is padded to the longest of its batch.
    assert_same_answer(build, batches, 2, told=["text_vectorization"])


def test_the_dropout_of_keras_2_is_that_of_one_device():
    def weights(devices):
        tf_keras.utils.set_random_seed(1)
        middle = tf_keras.layers.Dropout(0.5), tf_keras.layers.Dense(2)
        model = tf_keras.Sequential([tf_keras.layers.Dense(6, input_shape=[4]), *middle])
        model.compile("sgd", "mse")
        ((x, y),) = regression([23])
        if devices is None:
            model.fit(x, y, 8, verbose=0, shuffle=False)
        else:
            batches = [(x[i : i + 8], y[i : i + 8]) for i in (0, 8, 16)]
            outcome = fit(model, batches, devices, control={"isolation": "process"})
            assert (len(outcome["devices"]), outcome["warnings"]) == (devices, [])
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    np.testing.assert_allclose(weights(3), weights(None), atol=1e-6)
