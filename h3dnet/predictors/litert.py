"""LiteRT inference for the MediaPipe models."""

import threading
from functools import cache

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from h3dnet.geometry.arrays import Array
from h3dnet.predictors.model_files import get_model_path
from h3dnet.runs.threads import suppress_stderr

_DOWNLOAD_LOCK = threading.Lock()


def run_model(name: str, pixels: Array) -> list[Array]:
    """Return the outputs of the model `name` for the single image `pixels`."""
    model = load_model(name)
    model.set_tensor(model.get_input_details()[0]["index"], pixels[None].astype(np.float32))
    model.invoke()
    return [model.get_tensor(output["index"]).astype(float) for output in model.get_output_details()]


def load_model(name: str) -> Interpreter:
    """Return the calling thread's interpreter for the model `name`."""
    return _create_interpreter(name, threading.get_ident())


@cache
def _create_interpreter(name: str, _thread_id: int) -> Interpreter:
    with _DOWNLOAD_LOCK:
        model = Interpreter(model_content=get_model_path(name).read_bytes())
    with suppress_stderr():
        model.allocate_tensors()
    return model
