"""A bottleneck ResNet (He et al. 2016) for inference. It knows nothing of the detector on top of it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Shaped, UInt8

from reformer_jax.detector.networks import int8
from reformer_jax.detector.networks.layers import normalized, product, shares_trace
from reformer_jax.detector.networks.weights import Tensors

_WIDE = 128  # Channels. With fewer, rounding them or copying their windows costs more than it gains.


class FoldedConv(nnx.Module):
    """A convolution with the frozen batch norm that follows it, if one does, folded into kernel and bias."""

    def __init__(
        self, conv: Tensors, norm: Tensors | None = None, stride: int = 1, dilation: int = 1
    ) -> None:
        scale = norm["weight"] / np.sqrt(norm["running_var"] + 1e-5) if norm else np.float32(1)
        kernel, dtype = conv["weight"] * np.reshape(scale, (-1, 1, 1, 1)), conv.checkpoint.dtype
        outputs, inputs, self.side, _ = kernel.shape
        # On a CPU a product beats XLA's convolution, which is float32.
        self.is_product = self.side == 1 or (dtype != np.float32 and inputs >= _WIDE)
        rows = kernel.transpose(0, 2, 3, 1).reshape(outputs, -1)
        if not self.is_product:
            self.kernel: nnx.Param | int8.Kernel = nnx.Param(kernel.transpose(2, 3, 1, 0))
        elif dtype == np.int8 and inputs >= _WIDE:
            self.kernel = int8.Kernel(rows)
        else:
            self.kernel = nnx.Param(rows.astype(conv.checkpoint.float_type, copy=False))
        self.bias = nnx.Param(norm["bias"] - norm["running_mean"] * scale if norm else conv["bias"])
        self.stride, self.dilation = stride, dilation

    def __call__(self, x: Float[Array, "batch y x inputs"]) -> Float[Array, "batch y2 x2 outputs"]:
        if isinstance(self.kernel, int8.Kernel):
            x = self.kernel.convolve(x, self._windows)
        elif self.is_product:
            x = product(self._windows(x.astype(self.kernel.dtype)), self.kernel[...])
        else:
            strides, dilations, layout = (self.stride,) * 2, (self.dilation,) * 2, ("NHWC", "HWIO", "NHWC")
            padding = [(self.side // 2 * self.dilation,) * 2] * 2
            x = jax.lax.conv_general_dilated(x, self.kernel[...], strides, padding, None, dilations, layout)
        return x + self.bias[...]

    def _windows(self, x: Shaped[Array, "batch y x inputs"]) -> Shaped[Array, "batch y2 x2 window"]:
        stride, margin = self.stride, self.side // 2 * self.dilation
        padded = jnp.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
        (rows, columns), starts = x.shape[1:3], range(0, 2 * margin + 1, self.dilation)
        windows = [padded[:, i : i + rows : stride, j : j + columns : stride] for i in starts for j in starts]
        return jnp.concatenate(windows, axis=-1)


class Bottleneck(nnx.Module):
    def __init__(
        self, narrow: FoldedConv, mix: FoldedConv, widen: FoldedConv, shortcut: FoldedConv | None
    ) -> None:
        self.narrow, self.mix, self.widen, self.shortcut = narrow, mix, widen, shortcut

    @shares_trace
    def __call__(
        self, x: Float[Array, "batch y x inputs"], inside: Bool[Array, "_ _ 1"] | None = None
    ) -> Float[Array, "batch y2 x2 outputs"]:
        """Cells that are not `inside` count as padding."""
        narrowed = nnx.relu(self.narrow(x))
        residual = self.widen(nnx.relu(self.mix(narrowed if inside is None else narrowed * inside)))
        # Without the barrier, a CPU's compiler repeats all of a stage's sums in each block.
        return jax.lax.optimization_barrier(nnx.relu(residual + (self.shortcut(x) if self.shortcut else x)))


class ResNet(nnx.Module):
    """Built from tensors named as in torchvision and timm, which also give its depth and widths."""

    def __init__(self, tensors: Tensors) -> None:
        self.stem = FoldedConv(tensors / "conv1", tensors / "bn1", stride=2)
        self.blocks = nnx.List(
            _bottleneck(block, stride=2 if stage > 1 and index == 0 else 1)
            for stage in (1, 2, 3, 4)
            for index, block in enumerate((tensors / f"layer{stage}").numbered())
        )

    def __call__(self, pixels: UInt8[Array, "batch height width 3"]) -> Float[Array, "batch y x channels"]:
        """The last stage's feature map, with a cell for every 32 by 32 pixels."""
        x = nnx.max_pool(nnx.relu(self.stem(normalized(pixels))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return x


def _bottleneck(tensors: Tensors, stride: int) -> Bottleneck:
    shortcut = tensors / "downsample"
    return Bottleneck(
        FoldedConv(tensors / "conv1", tensors / "bn1"),
        FoldedConv(tensors / "conv2", tensors / "bn2", stride),
        FoldedConv(tensors / "conv3", tensors / "bn3"),
        FoldedConv(shortcut / 0, shortcut / 1, stride) if "downsample" in tensors else None,
    )
