"""Cuts a Piper voice's ONNX graph (VITS) into three that can be seeded and streamed.

    text:    phoneme ids, noise -> durations, and each frame's mean and deviation
    flow:    a draw from those  -> latent frames
    decoder: latent frames      -> samples

The last two are convolutions, so a window with enough context gives what the whole would.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

_FIRST_DECODER_WEIGHT = "dec.conv_pre.weight"


@dataclass(frozen=True)
class Part:
    model: bytes
    inputs: tuple[str, ...]  # the tensors at the cut, beside the voice's own inputs
    reach_frames: int = 0  # how far to each side an input frame affects the output


def cut_voice(path: Path) -> tuple[Part, Part, Part]:
    """Raises ValueError if the graph is not Piper's."""
    model = onnx.load(path)
    nodes: list[onnx.NodeProto] = list(model.graph.node)
    producers = {output: node for node in nodes for output in node.output}

    def consumer(tensor: str, op_type: str) -> onnx.NodeProto:
        (node,) = (each for each in nodes if tensor in each.input and each.op_type == op_type)
        return node

    duration_noise, frame_noise = (each for each in nodes if each.op_type == "RandomNormalLike")
    (ceil,) = (each for each in nodes if each.op_type == "Ceil")
    mean = frame_noise.input[0]
    deviation = consumer(frame_noise.output[0], "Mul").input[1]
    drawn = consumer(mean, "Add").output[0]
    latent = consumer(_FIRST_DECODER_WEIGHT, "Conv").input[0]
    _, frame_mask = producers[latent].input

    text = _between(model, [duration_noise.output[0]], [ceil.output[0], mean, deviation])
    flow = _between(model, [drawn, frame_mask], [latent])
    decoder = _between(model, [latent], [model.graph.output[0].name])
    decoder_reach = _reach_frames(decoder.graph)
    _lift_to_2d(decoder.graph)
    return (
        Part(text.SerializeToString(), (duration_noise.output[0],)),
        Part(flow.SerializeToString(), (drawn, frame_mask), _reach_frames(flow.graph)),
        Part(decoder.SerializeToString(), (latent,), decoder_reach),
    )


def _between(
    model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.ModelProto:
    """onnx's own extractor needs shapes for the whole graph, which take seconds to infer."""
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if any(output in needed and output not in inputs for output in node.output):
            nodes.append(node)
            needed.update(node.input)
    floats = onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        nodes[::-1],
        "piper",
        [helper.make_tensor_value_info(name, floats, [1, None, None]) for name in inputs]
        + [each for each in model.graph.input if each.name in needed],
        [helper.make_tensor_value_info(name, floats, None) for name in outputs],
        [each for each in model.graph.initializer if each.name in needed],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _reach_frames(graph: onnx.GraphProto) -> int:
    reach: dict[str, float] = {}
    steps_per_frame = 1  # grows with each transposed convolution; they lie on one path
    for node in graph.node:
        frames = max((reach.get(name, 0) for name in node.input), default=0)
        sizes = {attribute.name: attribute.ints for attribute in node.attribute}
        if node.op_type == "ConvTranspose":
            steps_per_frame *= sizes["strides"][0]
        if node.op_type in ("Conv", "ConvTranspose"):
            frames += sizes["pads"][0] / steps_per_frame  # every one pads to keep its length
        reach.update(dict.fromkeys(node.output, frames))
    return math.ceil(max(reach.values())) + (steps_per_frame > 1)


def _lift_to_2d(graph: onnx.GraphProto) -> None:
    """[1, C, T] becomes [1, C, 1, T]: onnxruntime has its blocked kernels for 2-D only."""
    weights = {each.name: each for each in graph.initializer}
    graph.initializer.append(helper.make_tensor("height", onnx.TensorProto.INT64, [1], [2]))
    lifted: set[str] = set()
    nodes = []
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose"):
            if node.input[0] not in lifted:
                flat, node.input[0] = node.input[0], f"{node.output[0]}/input"
                nodes.append(helper.make_node("Unsqueeze", [flat, "height"], [node.input[0]]))
                lifted.add(node.input[0])
            weights[node.input[1]].dims.insert(2, 1)
            for attribute in node.attribute:
                if attribute.name == "pads":
                    attribute.ints[:] = [0, attribute.ints[0], 0, attribute.ints[1]]
                elif attribute.name in ("dilations", "kernel_shape", "strides"):
                    attribute.ints.insert(0, 1)
        if lifted.intersection(node.input):
            lifted.update(node.output)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
