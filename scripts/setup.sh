# Sourced by the other scripts: sets $root, and creates or updates $root/.venv with the extras in $extras.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
expected=$(cat "$root/pyproject.toml" "$root/constraints.txt" <(echo "$root") | cksum)
stamp=$venv/installed-${extras:-core}

if [ "$(cat "$stamp" 2>/dev/null)" != "$expected" ]; then
    echo "Installing h3dnet into $venv. On Linux, torch may bring some 3 GB of CUDA: README.md says how to avoid that." >&2
    python=${PYTHON:-$(command -v "python$(cat "$root/.python-version")" || echo python3)}
    [ -x "$venv/bin/pip" ] || "$python" -P -m venv "$venv"
    "$venv/bin/python" -P -m pip install --quiet --no-compile --constraint "$root/constraints.txt" --editable "$root${extras:+[$extras]}" >&2
    echo "$expected" > "$stamp"
fi
