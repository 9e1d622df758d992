"""Small flax models, written as flax's users write them."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx


def parameters(model):
    return jax.eval_shape(model.init, jax.random.key(0), model.example)["params"]


class Mlp(nn.Module):
    example = jnp.ones((1, 7))

    @nn.compact
    def __call__(self, x):
        for _ in range(11):
            x = nn.relu(nn.Dense(8)(x))
        return nn.Dense(3)(x)


class ResNetBlock(nn.Module):
    filters: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(nn.BatchNorm(True)(nn.Conv(self.filters, (3, 3), use_bias=False)(x)))
        y = nn.BatchNorm(True)(nn.Conv(self.filters, (3, 3), use_bias=False)(y))
        if x.shape != y.shape:
            x = nn.Conv(self.filters, (1, 1), use_bias=False, name="conv_proj")(x)
            x = nn.BatchNorm(True, name="norm_proj")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    example = jnp.ones((1, 8, 8, 3))

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (7, 7), use_bias=False, name="conv_init")(x)
        x = nn.BatchNorm(True, name="bn_init")(x)
        for filters in (4, 4, 6, 6):
            x = ResNetBlock(filters)(x)
        return nn.Dense(10)(x.mean((1, 2)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(20)(nn.LayerNorm()(x)))
        return x + nn.Dense(8)(hidden), None


class Transformer(nn.Module):
    scanned: bool = False
    example = jnp.ones((1, 5), int)

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(30, 8)(tokens) + self.param("pos_embedding", nn.initializers.zeros, (1, 5, 8))
        if self.scanned:
            stack = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=3)
            x, _ = stack()(x, None)
        else:
            for _ in range(3):
                x, _ = Block()(x)
        return nn.Dense(30)(nn.LayerNorm()(x))


class Recurrent(nn.Module):
    example = jnp.ones((1, 5), int)

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(30)(nn.RNN(nn.OptimizedLSTMCell(12))(nn.Embed(30, 8)(tokens)))


class Cnn(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 4, (3, 3), rngs=rngs)
        self.batch_norm1 = nnx.BatchNorm(4, rngs=rngs)
        self.conv2 = nnx.Conv(4, 6, (3, 3), rngs=rngs)
        self.linear1 = nnx.Linear(54, 16, rngs=rngs)
        self.linear2 = nnx.Linear(16, 10, rngs=rngs)


class DecoderLayer(nnx.Module):
    def __init__(self, rngs):
        self.pre_norm = nnx.RMSNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.router = nnx.Linear(8, 4, use_bias=False, rngs=rngs)
        self.experts = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 4)
        )


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(30, 8, rngs=rngs)
        self.layers = nnx.List([DecoderLayer(rngs) for _ in range(2)])
        self.final_norm = nnx.RMSNorm(8, rngs=rngs)
        self.logits = nnx.Linear(8, 30, rngs=rngs)
