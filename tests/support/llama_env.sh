#!/usr/bin/env bash
# Prints the path of a llama-server: the one on the PATH, or conda-forge's, which it installs into .venv-llama once.
set -euo pipefail

command -v llama-server && exit
prefix=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/.venv-llama
if [[ ! -x $prefix/bin/llama-server ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "These tests need llama-server on the PATH, or micromamba to install it." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "llama.cpp=9222=cpu*" >&2
fi
echo "$prefix/bin/llama-server"
