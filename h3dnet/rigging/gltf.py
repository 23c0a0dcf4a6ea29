"""A GLB writer for skinned meshes with morph targets, which trimesh cannot export."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from h3dnet.geometry.arrays import Array

COMPONENT_TYPES = {"float32": 5126, "uint32": 5125, "uint8": 5121}
ACCESSOR_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
ARRAY_BUFFER, ELEMENT_ARRAY_BUFFER, CLAMP_TO_EDGE = 34962, 34963, 33071


class GltfBuilder:
    def __init__(self) -> None:
        self.document: dict[str, Any] = {"asset": {"version": "2.0", "generator": "h3dnet"}, "scene": 0}
        self._buffer = bytearray()

    def add_entry(self, key: str, **properties: Any) -> int:
        """Append an entry to the top-level array `key` and return its index."""
        self.document.setdefault(key, []).append(properties)
        return len(self.document[key]) - 1

    def add_accessor(self, values: np.ndarray, target: int | None = ARRAY_BUFFER) -> int:
        values = (values.astype(np.float32) if values.dtype.kind == "f" else values).reshape(len(values), -1)
        view = self._add_buffer_view(values.tobytes(), **({"target": target} if target else {}))
        types = {"componentType": COMPONENT_TYPES[values.dtype.name], "type": ACCESSOR_TYPES[values.shape[1]]}
        bounds = {"min": values.min(0).tolist(), "max": values.max(0).tolist()}
        return self.add_entry("accessors", bufferView=view, **types, count=len(values), **bounds)

    def add_indices(self, triangles: np.ndarray) -> int:
        return self.add_accessor(triangles.astype(np.uint32).ravel(), ELEMENT_ARRAY_BUFFER)

    def add_texture(self, name: str, content: bytes, mime_type: str) -> dict[str, int]:
        self.document["samplers"] = [{"wrapS": CLAMP_TO_EDGE, "wrapT": CLAMP_TO_EDGE}]
        image = self.add_entry("images", name=name, bufferView=self._add_buffer_view(content), mimeType=mime_type)
        return {"index": self.add_entry("textures", source=image, sampler=0)}

    def add_skeleton(self, parents: Mapping[str, str | None], joints: Array) -> int:
        """Add world-aligned joint nodes, which must be the first nodes, and return the skin's index."""
        positions = dict(zip(parents, joints, strict=True))
        for name, parent in parents.items():
            children = [index for index, child in enumerate(parents) if parents[child] == name]
            translation = (positions[name] - (positions[parent] if parent else 0)).tolist()
            self.add_entry("nodes", name=name, translation=translation, **({"children": children} if children else {}))
        inverse_binds = np.tile(np.eye(4), (len(joints), 1, 1))
        inverse_binds[:, 3, :3] = -joints  # glTF matrices are column-major.
        accessor = self.add_accessor(inverse_binds, None)
        return self.add_entry("skins", name="rig", joints=[*range(len(joints))], inverseBindMatrices=accessor)

    def add_skin_weights(self, weights: Array) -> dict[str, int]:
        """Return the attributes for the four largest `weights` (vertex x bone) of each vertex."""
        bones = np.argsort(-weights, axis=1, kind="stable")[:, :4]
        weights = np.take_along_axis(weights, bones, axis=1)
        joints = (bones * (weights > 0)).astype(np.uint8)
        return {"JOINTS_0": self.add_accessor(joints), "WEIGHTS_0": self.add_accessor(weights)}

    def to_bytes(self) -> bytes:
        text = json.dumps(self.document | {"buffers": [{"byteLength": len(self._buffer)}]}, allow_nan=False).encode()
        chunks = [(b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", bytes(self._buffer))]
        body = b"".join(struct.pack("<I", len(content)) + chunk_type + content for chunk_type, content in chunks)
        return b"glTF" + struct.pack("<II", 2, 12 + len(body)) + body

    def _add_buffer_view(self, content: bytes, **properties: int) -> int:
        offset = len(self._buffer)
        self._buffer += content + bytes(-len(content) % 4)
        return self.add_entry("bufferViews", buffer=0, byteOffset=offset, byteLength=len(content), **properties)
