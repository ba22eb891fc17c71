"""Random calls of each operator in OneFlow's table. A case is a function from a `Draw` to the call's arguments."""

import math
import random

import torch

CASES = {}


class Draw(random.Random):
    def shape(self, low=1, high=6):
        return [self.choice([1, 2, 3, 5]) for _ in range(self.randint(low, high))]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, count):
        return [axis - self.choice([0, rank]) for axis in self.sample(range(rank), count)]

    def maybe(self, value):
        return self.choice([None, value, value])

    def number(self):
        return self.choice([-3, -1, 1, 2, 0.37, -2.5, 1e-8, 1e6])

    def tensor(self, *shape, change=lambda x: x):
        """Plain, permuted, sliced or expanded."""
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        kind, order = self.randrange(4), self.sample(range(len(shape)), len(shape))
        sizes = [shape, shape, [size * 2 + 1 for size in shape], [self.choice([1, size]) for size in shape]][kind]
        x = change(torch.randn(sizes, generator=generator))
        if kind == 1:
            return torch.empty_permuted(shape, order).copy_(x)
        return x[(slice(1, None, 2),) * len(shape)] if kind == 2 else x.expand(shape)

    def any(self, low=1, high=6, **options):
        return self.tensor(*self.shape(low, high), **options)

    def broadcast(self, shape, low=1, **options):
        """A tensor that broadcasts to `shape`."""
        kept = shape[-self.randint(low, len(shape)) :]
        return self.tensor(*(self.choice([1, size, size]) for size in kept), **options)


def case(names):
    def add(function):
        CASES.update(dict.fromkeys(names.split(), function))

    return add


def with_axis(draw, low=1):
    x = draw.any(low)
    return x, draw.axis(x.ndim)


def positive(x):
    return x.abs() + 0.1


def regrouped(draw, x):
    return draw.sample(list(x.shape), x.ndim)


# Shapes

case("aten.reshape.default")(lambda d: (x := d.any(), [-1, *regrouped(d, x)[1:]]))
case("aten.view.default")(lambda d: (x := d.any().contiguous(), regrouped(d, x)))
case("aten.reshape_as.default aten.view_as.default")(lambda d: (x := d.any().contiguous(), d.tensor(*regrouped(d, x))))
case("aten.flatten.using_ints")(lambda d: (x := d.any(), d.axis(x.ndim), -1))
case("aten.unflatten.int")(lambda d: (d.tensor(2, 6, 12), d.choice([1, -1]), d.choice([[2, -1], [1, 3, -1]])))
case("aten.squeeze.default")(lambda d: (d.tensor(*d.shape(1, 5), 2),))
case("aten.squeeze.dim")(lambda d: with_axis(d, 2))
case("aten.unsqueeze.default")(lambda d: (x := d.any(1, 5), d.axis(x.ndim + 1)))
case("aten.contiguous.default aten.clone.default")(lambda d: (d.any(),))
case("aten.to.dtype")(lambda d: (d.any(), torch.float32, False, d.random() < 0.5))
case("aten.type_as.default")(lambda d: (d.any(), d.any()))
case("aten.permute.default")(lambda d: (x := d.any(), d.axes(x.ndim, x.ndim)))
case("aten.transpose.int aten.movedim.int")(lambda d: (x := d.any(), d.axis(x.ndim), d.axis(x.ndim)))
case("aten.movedim.intlist")(lambda d: (x := d.any(2), d.axes(x.ndim, 2), d.axes(x.ndim, 2)))
case("aten.expand.default")(lambda d: (d.broadcast(shape := d.shape()), [*shape[:-1], d.choice([-1, shape[-1]])]))
case("aten.expand_as.default")(lambda d: (d.broadcast(shape := d.shape()), d.tensor(*shape)))
case("aten.select.int")(lambda d: (x := d.any(2), axis := d.axis(x.ndim), d.axis(x.shape[axis])))
case("aten.chunk.default aten.split.Tensor")(lambda d: (x := d.any(), d.randint(1, 4), d.axis(x.ndim)))
case("aten.split_with_sizes.default")(lambda d: (d.tensor(6, 2, 6), d.choice([[6], [1, 3, 2]]), d.choice([0, -1])))
case("aten.unbind.int")(lambda d: with_axis(d, 2))
case("aten.repeat.default")(lambda d: (x := d.any(1, 4), [d.randint(1, 3) for _ in range(x.ndim + d.randint(0, 2))]))
case("aten.repeat_interleave.self_int")(lambda d: (x := d.any(), d.randint(1, 3), d.axis(x.ndim)))


@case("aten.slice.Tensor")
def _(d):
    x, axis = with_axis(d)
    size, start = x.shape[axis], d.randrange(x.shape[axis])
    end = d.choice([None, 2**63 - 1, d.randint(start + 1, size), -1 if start < size - 1 else size])
    return x, axis, d.choice([None, -99, start, start - size]), end, d.choice([1, 1, 2, 3])


@case("aten.narrow.default")
def _(d):
    x, axis = with_axis(d)
    start = d.axis(x.shape[axis])
    return x, axis, start, d.randint(1, x.shape[axis] - start % x.shape[axis])


@case("aten.cat.default aten.concat.default")
def _(d):
    shape = d.shape()
    axis = d.axis(len(shape))
    before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
    return [d.tensor(*before, d.randint(1, 3), *after) for _ in range(d.randint(1, 3))], axis


@case("aten.stack.default")
def _(d):
    shape = d.shape(1, 5)
    return [d.tensor(*shape) for _ in range(d.randint(1, 3))], d.axis(len(shape) + 1)


def padding(d, x):
    return [d.randint(0, 2) for _ in range(2 * d.randint(1, x.ndim))]


case("aten.constant_pad_nd.default")(lambda d: (x := d.any(), padding(d, x), d.choice([0, 2, -math.inf])))


@case("aten.pad.default")
def _(d):
    mode, rank = d.choice(["constant", "reflect", "replicate", "circular"]), d.randint(1, 3)
    if mode == "constant":
        return (x := d.any()), padding(d, x), mode, d.maybe(-1.5)
    x = d.tensor(*d.shape(1, 2), *(d.randint(3, 5) for _ in range(rank)))
    return x, [d.randint(0, 2) for _ in range(2 * rank)], mode


def enlargement(d, rank):
    x, sizes = d.any(rank + 2, rank + 2), [d.randint(1, 13) for _ in range(rank)]
    return d.choice([(x, sizes, None), (x, None, [float(d.randint(1, 3)) for _ in range(rank)])])


case("aten.upsample_nearest2d.vec")(lambda d: enlargement(d, 2))
case("aten.upsample_nearest3d.vec")(lambda d: enlargement(d, 3))
case("aten.upsample_nearest2d.default")(lambda d: (d.any(4, 4), [d.randint(1, 13), d.randint(1, 13)]))

# Elementwise


def operands(d, **options):
    shape = d.shape()
    x = d.choice([d.tensor(*shape), d.broadcast(shape)])
    return x, d.choice([d.number(), d.broadcast(shape, **options), d.broadcast(shape, **options)])


case("aten.add.Tensor aten.sub.Tensor")(lambda d: (*operands(d), {"alpha": d.choice([1, 1, 0, -2, 0.5])}))
case("aten.rsub.Tensor")(lambda d: (x := d.any(), d.broadcast(x.shape), {"alpha": d.choice([1, -2, 0.5])}))
case("aten.rsub.Scalar aten.add.Scalar")(lambda d: (d.any(), d.choice([0, d.number()]), d.choice([1, -2, 0.5])))
case("aten.mul.Tensor aten.div.Tensor")(lambda d: operands(d, change=positive))
case("aten.pow.Tensor_Scalar")(lambda d: (d.any(), d.choice([2, 2.0])))
case("aten.gelu.default")(lambda d: (d.any(change=lambda x: x**5), {"approximate": d.choice(["none", "tanh"])}))
case("aten.clamp.default")(lambda d: (d.any(), *d.choice([(-1, 0.5), (None, 0), (0.25, None), (1, 1)])))
case("aten.clamp_min.default aten.clamp_max.default")(lambda d: (d.any(), d.number()))
for name in ("neg", "exp", "sin", "cos", "relu", "abs", "square"):
    case(f"aten.{name}.default")(lambda d: (d.any(),))
case("aten.silu.default aten.sigmoid.default aten.tanh.default")(lambda d: (d.any(change=lambda x: x**5),))
case("aten.sqrt.default aten.rsqrt.default aten.reciprocal.default")(lambda d: (d.any(change=positive),))


@case("aten.addcmul.default")
def _(d):
    shape = d.shape()
    return d.broadcast(shape), d.broadcast(shape), d.broadcast(shape), {"value": d.choice([1, -2, 0.5])}


# Reductions and norms


@case("aten.sum.dim_IntList aten.mean.dim")
def _(d):
    x = d.any()
    axes = d.axes(x.ndim, d.randint(1, x.ndim))
    return x, axes, len(axes) == x.ndim or d.random() < 0.5


def normalised(d):
    x = d.tensor(*d.shape(0, 4), 7) + torch.arange(7.0)  # A constant row would leave only rounding errors.
    return x, list(x.shape[-d.randint(1, x.ndim) :])


@case("aten.layer_norm.default")
def _(d):
    x, shape = normalised(d)
    return x, shape, d.maybe(d.tensor(*shape)), d.maybe(d.tensor(*shape)), d.choice([1e-5, 0.1])


@case("aten.rms_norm.default")
def _(d):
    x, shape = normalised(d)
    return x * d.choice([1, 1e-4]), shape, d.maybe(d.tensor(*shape)), d.maybe(0.1)


@case("aten.group_norm.default")
def _(d):
    x = d.tensor(d.randint(1, 3), 12, *d.shape(0, 3))
    return x, d.choice([1, 2, 3]), d.maybe(d.tensor(12)), d.maybe(d.tensor(12)), d.choice([1e-2, 0.1])


case("aten.softmax.int")(with_axis)

# Layers

ACTIVATIONS = ["none", "silu", "gelu", "gelu_tanh"]


def layer(d, width, height):
    """The bias is plain, as a parameter is."""
    return d.tensor(height, width), d.maybe(d.tensor(height).contiguous())


def product(d, rank):
    *batch, rows, inner, columns = d.shape(rank + 1, rank + 1)
    return d.tensor(*batch, rows, inner), d.tensor(*batch, inner, columns)


def convolution(d, rank, dilated=True):
    channels, filters = d.shape(2, 2)
    x = d.tensor(d.randint(1, 2), channels, *(d.randint(5, 8) for _ in range(rank)))
    weight = d.tensor(filters, channels, *(d.randint(1, 3) for _ in range(rank)))
    count = d.choice([1, rank]) if dilated else rank
    geometry = [[d.randint(low, 2) for _ in range(count)] for low in (1, 0, 1)]
    return x, weight, d.maybe(d.tensor(filters).contiguous()), *geometry[: 3 if dilated else 2]


def attention(d):
    batch, heads, length, keys, width, value_width = d.shape(6, 6)
    return [d.tensor(batch, heads, *sizes) for sizes in ((length, width), (keys, width), (keys, value_width))]


case("aten.linear.default")(lambda d: (x := d.any(), *layer(d, x.shape[-1], d.randint(1, 4))))
case("aten.mm.default")(lambda d: product(d, 2))
case("aten.bmm.default")(lambda d: product(d, 3))
case("aten.matmul.default")(lambda d: product(d, d.randint(2, 6)))
for rank in (1, 2, 3):
    case(f"aten.conv{rank}d.default")(lambda d, rank=rank: convolution(d, rank))
case("slipstream.attention.default")(lambda d: (*attention(d), d.maybe(0.3)))


def added_product(d, rank):
    first, second = product(d, rank)
    beta = d.choice([0, 1, -0.5])
    added = d.broadcast((first @ second).shape, change=lambda x: x if beta else x * math.nan)
    return added, first, second, {"beta": beta, "alpha": d.choice([1, 0.3])}


case("aten.addmm.default")(lambda d: added_product(d, 2))
case("aten.baddbmm.default")(lambda d: added_product(d, 3))


@case("aten.scaled_dot_product_attention.default")
def _(d):
    query, key, value = attention(d)
    mask = d.broadcast([*query.shape[:3], key.shape[2]], 2, change=lambda x: x.masked_fill(x < 0, -math.inf))
    return query, key, value, d.maybe(mask), {"scale": d.maybe(0.3)}


@case("slipstream.linear.default")
def _(d):
    x, height, activation = d.any(), d.randint(1, 4), d.choice(["none", *ACTIVATIONS])
    residual = d.maybe(d.tensor(*x.shape[:-1], height)) if activation == "none" else None
    return x, *layer(d, x.shape[-1], height), activation, residual


@case("slipstream.feed_forward.default")
def _(d):
    x, (hidden, height), gated = d.any(), d.shape(2, 2), d.random() < 0.5
    first, second = layer(d, x.shape[-1], hidden * (1 + gated)), layer(d, hidden, height)
    return x, *first, d.choice(ACTIVATIONS[1:]), gated, *second, d.maybe(d.tensor(*x.shape[:-1], height))


@case("slipstream.enlarged_conv2d.default")
def _(d):
    return d.tensor(2, 3, 4, 5), d.tensor(4, 3, 3, 3), d.maybe(d.tensor(4)), d.randint(4, 9), d.randint(5, 11)


@case("slipstream.conv2d.default")
def _(d):
    given = convolution(d, 2, dilated=False)
    return *given, d.maybe(d.tensor(*torch.conv2d(*given).shape))


# The host's operators


def rope(d, count, normalises, partly=False):
    positions, pairs = d.shape(3, 3), d.choice([1, 2, 4])
    width = 2 * pairs + (d.choice([0, 2, 4]) if partly else 0)
    matrices = d.tensor(*(d.choice([1, size, size]) for size in positions), pairs, 2, 2)
    given = [*(d.tensor(*positions, width) for _ in range(count)), matrices]
    if normalises:
        given += [d.tensor(width), *[d.maybe(d.tensor(width))] * (count - 1), d.choice([1e-6, 0.1])]
    return [*given, 2 * pairs] if partly else given


for suffix in ("", "_split_half"):
    case(f"comfy_kitchen.apply_rope{suffix}.default")(lambda d: rope(d, 2, False))
    case(f"comfy_kitchen.apply_rope{suffix}1.default")(lambda d: rope(d, 1, False))
    case(f"comfy_kitchen.rms_rope{suffix}.default")(lambda d, partly=bool(suffix): rope(d, 2, True, partly))
    case(f"comfy_kitchen.rms_rope{suffix}1.default")(lambda d: rope(d, 1, True))


@case("comfy_kitchen.adaln.default comfy_kitchen.rms_adaln.default")
def _(d):
    x = normalised(d)[0]
    return x, d.broadcast(x.shape), d.broadcast(x.shape), d.choice([1e-6, 0.1])
