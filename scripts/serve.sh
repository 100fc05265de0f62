#!/usr/bin/env bash
# Installs finback into .venv, with the extra that the GPU needs, and serves a model: a small one unless --model-path is given.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/install.sh"
exec "$root/.venv/bin/finback" serve "$@"
