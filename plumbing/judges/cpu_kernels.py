"""Layers in int8 and float32 through onnxruntime, for where torch's own are slow on a CPU."""

import onnx
import torch
from torch import Tensor

from plumbing.onnx_model import OnnxModel

# Each row of x has its own scale, or a clip's loud frames would drown its quiet ones.
INT8_LINEAR = """
linear (float[M, K] x, int8[K, N] weight, float[N] scale, float[N] bias) => (float[M, N] y)
<int64[1] axis = {1}, float levels = {127}, float tiny = {1e-12}, float one = {1}, uint8 zero = {128}> {
    high = ReduceMax(x, axis)
    low = ReduceMin(x, axis)
    depth = Neg(low)
    peak = Max(high, depth, tiny)
    step = Div(peak, levels)
    steps = Squeeze(step, axis)
    rows = Shape(steps)
    zeros = Expand(zero, rows)
    whole = QuantizeLinear <axis = 0> (x, steps, zeros)
    product = com.microsoft.MatMulIntegerToFloat(whole, weight, one, scale, zero)
    restored = Mul(product, step)
    y = Add(restored, bias)
}"""
FLOAT_LINEAR = """
linear (float[M, K] x, float[N, K] weight, float[N] bias) => (float[M, N] y) {
    y = Gemm <transB = 1> (x, weight, bias)
}"""
# Four 3 x 3 convolutions and a pooling. Their outputs are unsigned, which is the ReLU.
INT8_CONVOLUTIONS = """
convolutions (float[B, 1, T, F] x) => (float[B, U, V, C] y)
<float one = {1}, uint8 zero = {0}, int8 signed_zero = {0}> {
    x0 = QuantizeLinear(x, first_step, first_zero)
    x1 = QLinearConv <pads = [1, 1, 1, 1]> (x0, one, first_zero, weight0, scale0, signed_zero, one, zero, bias0)
    x2 = QLinearConv <pads = [1, 1, 1, 1]> (x1, one, zero, weight1, scale1, signed_zero, one, zero, bias1)
    x3 = QLinearConv <pads = [1, 1, 1, 1]> (x2, one, zero, weight2, scale2, signed_zero, one, zero, bias2)
    x4 = QLinearConv <pads = [1, 1, 1, 1]> (x3, one, zero, weight3, scale3, signed_zero, one, zero, bias3)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x4)
    channels_last = Transpose <perm = [0, 2, 3, 1]> (pooled)
    whole = DequantizeLinear(channels_last, one, zero)
    y = Mul(whole, last_step)
}"""


def compile_graph(text: str, constants: dict[str, Tensor] | None = None) -> OnnxModel:
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>' + text)
    for name, tensor in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    return OnnxModel(model.SerializeToString(), torch.device("cpu"))


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(outputs, ...) -> whole numbers of that shape, and the (outputs,) scales that restore them."""
    cpu = torch.cpu.get_capabilities()
    # Without VNNI, x86 adds pairs of products in 16 bits, which only 7-bit weights cannot overflow.
    overflows = cpu["architecture"] == "x86_64" and not (cpu["avx512_vnni"] or cpu["avx_vnni"])
    rows = weight.flatten(1)
    scale = rows.abs().amax(1).clamp(min=1e-12) / (63 if overflows else 127)
    return (rows / scale[:, None]).round().to(torch.int8).view(weight.shape), scale


class Linear:
    """Stands in for `torch.nn.functional.linear`, with weights that `prepare` has converted."""

    def __init__(self, int8: bool) -> None:
        self.int8, self.model = int8, compile_graph(INT8_LINEAR if int8 else FLOAT_LINEAR)

    def prepare(self, weight: Tensor) -> tuple[Tensor, ...]:
        if not self.int8:
            return (weight,)
        whole, scale = to_int8(weight)
        return whole.T.contiguous(), scale

    def __call__(self, x: Tensor, weight: tuple[Tensor, ...], bias: Tensor) -> Tensor:
        return self.model(x.flatten(0, -2), *weight, bias).unflatten(0, x.shape[:-1])


def int8_convolutions(layers: list[tuple[Tensor, Tensor]], example: Tensor, low: float, high: float) -> OnnxModel:
    """INT8_CONVOLUTIONS with the `layers`' weights and biases, for inputs from `low` to `high`. Each channel's 255
    steps reach as far as it does on `example`, and at least a quarter as far as its layer's largest."""
    step = torch.tensor([(high - low) / 255])
    constants = {"first_step": step[0], "first_zero": (-low / step[0]).round().to(torch.uint8)}
    for i, (weight, bias) in enumerate(layers):
        example = torch.conv2d(example, weight, bias, padding=1).relu()
        next_step = example.amax((0, 2, 3)).clamp(min=example.max() / 4) / 255
        whole, scale = to_int8(weight * step.view(1, -1, 1, 1) / next_step.view(-1, 1, 1, 1))
        constants |= {f"weight{i}": whole, f"scale{i}": scale, f"bias{i}": (bias / next_step / scale).round().int()}
        step = next_step
    return compile_graph(INT8_CONVOLUTIONS, constants | {"last_step": step})
