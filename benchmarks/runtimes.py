"""Attention's forward pass in other runtimes, each in its best form, for `peers.py forward`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import headwise
import shapes
import torch
from torch import Tensor

Run = Callable[[], Tensor]  # gives [B,H,L,D]


@dataclass
class Row:
    """Self-attention in float32. `segments` are of equal length."""

    batch: int
    heads: int
    length: int
    width: int
    causal: bool = True
    window: int | None = None
    segments: int = 1

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        """Q, K and V as [B,L,H,D], which is how a projection leaves them."""
        return [torch.randn(self.batch, self.length, self.heads, self.width) for _ in range(3)]

    def by_head(self) -> list[Tensor]:
        return [x.transpose(1, 2) for x in self.inputs]

    def is_plain(self) -> bool:
        return self.window is None and self.segments == 1

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        size = self.length // self.segments
        seen = (query // size == key // size) & (query - key < (self.window or self.length))
        return seen & (query >= key) if self.causal else seen


# The rows of `headwise bench` that use nothing which one of the runtimes lacks.
ROWS = {
    name: Row(length=row.pop("queries"), **row)
    for name, row in shapes.suite("bench").items()
    if set(row) <= {"batch", "heads", "queries", "width", "causal", "window", "segments"}
}


def with_headwise(row: Row) -> Run:
    q, k, v = row.by_head()
    numbers = torch.arange(row.length).expand(row.batch, -1) // (row.length // row.segments)
    segments = numbers if row.segments > 1 else None
    return lambda: headwise.attention(
        q, k, v, causal=row.causal, window=row.window, segments=segments
    )


def with_pytorch(row: Row, dtype: torch.dtype = torch.float32) -> Run:
    q, k, v = (x.to(dtype) for x in row.by_head())
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v)
    if row.is_plain():
        return lambda: attend(is_causal=row.causal)
    places = torch.arange(row.length)
    mask = torch.where(row.sees(places[:, None], places), 0, -torch.inf).to(dtype)
    return lambda: attend(mask)


def with_flex_attention(row: Row) -> Run | None:
    """It pays only where it can skip blocks of 128 keys."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not row.causal or row.length < 1024:
        return None
    sizes = (None, None, row.length, row.length)
    mask = create_block_mask(lambda b, h, query, key: row.sees(query, key), *sizes, device="cpu")
    q, k, v = (x.contiguous() for x in row.by_head())
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=mask)


def onnx_operator(row: Row, name: str, more: dict[str, Tensor | None], **attributes: Any) -> Run:
    """`more` are the inputs after Q, K and V, with None for one that is left out."""
    import onnxruntime
    from onnx import helper

    inputs = dict(zip("qkv", (x.flatten(2) for x in row.inputs), strict=True)) | more
    arrays = {key: x.numpy() for key, x in inputs.items() if x is not None}
    outputs = ["out", "present_key", "present_value"] if more else ["out"]
    names = [key if key in arrays else "" for key in inputs]
    node = helper.make_node(
        name, names, outputs, domain="com.microsoft", num_heads=row.heads, **attributes
    )
    described = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in arrays.items()
    ]
    graph = helper.make_graph([node], name, described, [helper.make_empty_tensor_value_info("out")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    shape = row.inputs[0].shape
    return lambda: torch.from_numpy(session.run(["out"], arrays)[0]).view(shape).transpose(1, 2)


def with_onnx_multi_head(row: Row) -> Run | None:
    if not row.is_plain():
        return None
    return onnx_operator(row, "MultiHeadAttention", {}, unidirectional=int(row.causal))


def with_onnx_group_query(row: Row) -> Run | None:
    if not row.causal or row.segments > 1:
        return None
    more = {
        "past_key": None,
        "past_value": None,
        "last_keys": torch.full([row.batch], row.length - 1, dtype=torch.int32),
        "length": torch.tensor(row.length, dtype=torch.int32),
    }
    window = row.window or -1
    return onnx_operator(
        row, "GroupQueryAttention", more, kv_num_heads=row.heads, local_window_size=window
    )


def with_openvino(row: Row) -> Run | None:
    import openvino
    from openvino import opset13

    if not row.is_plain():
        return None
    arrays = [x.contiguous().numpy() for x in row.by_head()]
    inputs = [opset13.parameter(x.shape, x.dtype) for x in arrays]
    model = openvino.Model(opset13.scaled_dot_product_attention(*inputs, causal=row.causal), inputs)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


# None is a row that the runtime has no operator for.
PEERS: dict[str, Callable[[Row], Run | None]] = {
    "PyTorch": with_pytorch,
    "ONNX Runtime, MultiHeadAttention": with_onnx_multi_head,
    "ONNX Runtime, GroupQueryAttention": with_onnx_group_query,
    "OpenVINO": with_openvino,
    "FlexAttention": with_flex_attention,
}
