#!/usr/bin/env bash
# Installs finback into .venv and serves a model, a small default one unless --model-path is given.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# Capability 10.x is Blackwell's data-centre cards.
capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true)
if grep -q '^10\.' <<<"$capabilities"; then extra=blackwell; else extra=; fi
"$root/scripts/install.sh" "$extra"
exec "$root/.venv/bin/finback" serve "$@"
