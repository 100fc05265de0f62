#!/usr/bin/env bash
# Checks the fakes of Blackwell's libraries against the pinned releases. It needs no GPU, and leaves .venv as it is.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
pins=$(.venv/bin/python -c 'from finback_kernels.libraries.entries import RELEASES
for release in RELEASES.values(): print("==".join(release))')
.venv/bin/pip install --quiet --no-deps --no-compile --target "$folder" --requirement <(echo "$pins")
FINBACK_TEST_LIBRARIES=1 PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
    .venv/bin/python -m pytest -q test/registered/kernels/test_library_fakes.py
