#!/bin/sh
# Fills /opt/swarm-node, a virtual environment, in two steps so that the slow one is cached.
#   install.sh dependencies cuda|cuda12|cpu
#   install.sh project SOURCE
set -eu

venv=/opt/swarm-node
pins="$(dirname "$0")/requirements.txt"
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

case "${1:-} ${2:-}" in
"dependencies cuda")
    python3 -m venv "$venv"
    "$venv/bin/pip" install --requirement "$pins"
    ;;
"dependencies cuda12")
    python3 -m venv "$venv"
    # PyPI's torch needs driver 580 or later. Its CUDA libraries come in the second step.
    "$venv/bin/pip" install --no-deps "$(grep '^torch==' "$pins")" \
        --index-url "${TORCH_CUDA12_INDEX:-https://download.pytorch.org/whl/cu126}"
    "$venv/bin/pip" install --requirement "$pins"
    ;;
"dependencies cpu")
    python3 -m venv "$venv"
    # PyPI's torch is the CUDA build, which is several gigabytes larger.
    "$venv/bin/pip" install --no-deps "$(grep '^torch==' "$pins")" \
        --index-url "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}"
    "$venv/bin/pip" install --requirement "$pins"
    ;;
"project "?*)
    "$venv/bin/pip" install --no-deps "$2"
    "$venv/bin/pip" check
    ;;
*)
    echo "usage: $0 dependencies cuda|cuda12|cpu, or $0 project SOURCE" >&2
    exit 2
    ;;
esac
