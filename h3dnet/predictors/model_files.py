"""The pretrained models (all Apache-2.0), downloaded once from their publishers and verified by SHA-256."""

import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from urllib.request import Request, urlopen

import platformdirs
import truststore

from h3dnet.errors import InputError
from h3dnet.runs.caches import get_temporary_cache, is_writable
from h3dnet.runs.files import hash_file, write_atomically, write_bytes

# The last release that contains the face models. It is not installed, because it requires numpy < 2.
WHEEL = ["mediapipe==0.10.21", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"]
PIP_OPTIONS = ["--no-deps", "--only-binary=:all:", "--no-cache-dir", "--no-input", "--disable-pip-version-check"]
HUB_ENDPOINT, TIMEOUT_SECONDS = "https://huggingface.co", 300
REPOSITORY, REVISION = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
DETECTOR = "face_detection_full_range_sparse.tflite"
LANDMARKER = "face_landmark.tflite"
EYE_LANDMARKER = "iris_landmark.tflite"
BACKBONE = "dinov2-small/model.safetensors"
HASHES = {
    BACKBONE: "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    DETECTOR: "2c3728e6da56f21e21a320433396fb06d40d9088f2247c05e5635a688d45dfe1",
    LANDMARKER: "1055cb9d4a9ca8b8c688902a3a5194311138ba256bcc94e336d8373a5f30c814",
    EYE_LANDMARKER: "d1744d2a09c25f501d39eba4faff47e53ecca8852c5ce19bce8eeac39357521f",
}
MODELS_ENV_VAR = "H3DNET_MODELS"


def get_model_path(name: str) -> Path:
    """Return the path of the model `name` in $H3DNET_MODELS if set, else in the user cache, downloading if needed."""
    if directory := os.environ.get(MODELS_ENV_VAR):
        if not (path := Path(directory, name)).is_file():
            raise InputError(f"The directory {MODELS_ENV_VAR}={directory} has no {name}.")
        if not _has_expected_hash(path, name):
            raise InputError(f"{path} has an unexpected SHA-256 hash: replace the file.")
        return path
    if _has_expected_hash(path := platformdirs.user_cache_path("h3dnet") / "models" / name, name):
        return path
    if not is_writable(path.parent) and _has_expected_hash(path := get_temporary_cache() / name, name):
        return path
    try:
        (_download_backbone if name == BACKBONE else _download_face_models)(path)
        if not _has_expected_hash(path, name):
            raise OSError("SHA-256 mismatch")
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(f"Cannot download {name} ({cause}): set {MODELS_ENV_VAR} to its directory.") from error
    return path


def _has_expected_hash(path: Path, name: str) -> bool:
    return os.access(path, os.R_OK) and hash_file(path) == HASHES[name]


def _download_backbone(path: Path) -> None:
    """Send one anonymous request. The hub's client would add the user's token, telemetry and API calls."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true"):
        raise OSError("HF_HUB_OFFLINE is set")
    endpoint = os.environ.get("HF_ENDPOINT", HUB_ENDPOINT).rstrip("/")
    request = Request(f"{endpoint}/{REPOSITORY}/resolve/{REVISION}/{path.name}", headers={"User-Agent": "h3dnet"})
    with (
        urlopen(request, timeout=TIMEOUT_SECONDS, context=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)) as response,
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        shutil.copyfileobj(response, file)


def _download_face_models(path: Path) -> None:
    """Download with pip to use its index settings. `-P` and an empty working directory prevent local imports."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-P", "-m", "pip", "download", *PIP_OPTIONS, "--dest", directory, *WHEEL]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
        if result.returncode:
            raise OSError(result.stderr)
        with zipfile.ZipFile(next(Path(directory).glob("*.whl"))) as wheel:
            for member in wheel.namelist():
                if (name := member.rpartition("/")[2]) in HASHES:
                    write_bytes(path.with_name(name), wheel.read(member))
