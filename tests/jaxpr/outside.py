"""U-Nets as users of Flax Linen, Equinox and Keras write them. None of them knows of jaxseg."""

import os

import flax.linen as linen
import jax
import jax.numpy as jnp


class LinenUNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        def block(x, width):
            x = linen.Conv(width, (3, 3))(x)
            return linen.relu(linen.BatchNorm(use_running_average=not train)(x))

        skip = block(x, 4)
        x = block(linen.max_pool(skip, (2, 2), (2, 2)), 8)
        x = jax.image.resize(x, (*skip.shape[:3], 8), "bilinear")
        return linen.Conv(2, (1, 1))(block(jnp.concatenate([skip, x], -1), 4))


def equinox_unet(key):
    """It takes one channels-first image, as Equinox's layers do."""
    import equinox as eqx

    class UNet(eqx.Module):
        first: eqx.nn.Conv2d
        norm: eqx.nn.GroupNorm
        pool: eqx.nn.MaxPool2d
        deep: eqx.nn.Conv2d
        up: eqx.nn.ConvTranspose2d
        head: eqx.nn.Conv2d

        def __call__(self, x):
            skip = jax.nn.silu(self.norm(self.first(x)))
            x = self.up(jax.nn.relu(self.deep(self.pool(skip))))
            return self.head(jnp.concatenate([skip, x]))

    keys = jax.random.split(key, 4)
    return UNet(
        eqx.nn.Conv2d(3, 4, 3, padding=1, key=keys[0]),
        eqx.nn.GroupNorm(2, 4),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Conv2d(4, 8, 3, padding="SAME", padding_mode="REFLECT", key=keys[1]),
        eqx.nn.ConvTranspose2d(8, 4, 2, 2, key=keys[2]),
        eqx.nn.Conv2d(8, 2, 3, padding=1, key=keys[3]),
    )


def keras_unet(path):
    """Write a `.keras` file, and give the model that loads from it."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    image = keras.Input((None, None, 3))
    skip = layers.Conv2D(4, 3, padding="same")(layers.Rescaling(0.5)(image))
    skip = layers.Activation("relu")(layers.BatchNormalization()(skip))
    x = layers.SeparableConv2D(8, 3, padding="same")(layers.MaxPooling2D(3, 2, "same")(skip))
    x = layers.Dropout(0.1)(layers.GroupNormalization(2)(x))
    x = layers.UpSampling2D(2, interpolation="bilinear")(
        layers.AveragePooling2D(2, padding="same")(x)
    )
    x = layers.add([layers.Conv2DTranspose(8, 3, 2, "same")(x), layers.UpSampling2D(2)(x)])
    x = layers.Conv2D(2, 3, padding="same", activation="softmax")(layers.concatenate([skip, x]))
    keras.Model(image, x).save(path)
    return keras.saving.load_model(path)
