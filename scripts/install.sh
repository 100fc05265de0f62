#!/usr/bin/env bash
# Makes .venv and installs this checkout into it: install.sh [EXTRA]. It does nothing if that is already done.
# PYTHON chooses the interpreter. To use another torch, install it into .venv first.
set -euo pipefail
cd "$(dirname "$0")/.."

extra=${1:-}

# Mooncake's wheel loads these from the system.
if [[ $extra = test || $extra = fleet ]] && [ "$(uname)" = Linux ]; then
    libraries=$(PATH=$PATH:/sbin ldconfig -p) missing=()
    for pair in libibverbs.so.1:libibverbs1 libcurl.so.4:libcurl4 libnuma.so.1:libnuma1; do
        [[ $libraries = *"${pair%:*} "* ]] || missing+=("${pair#*:}")
    done
    if [ ${#missing[@]} -gt 0 ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
    elif [ ${#missing[@]} -gt 0 ]; then
        echo "Mooncake needs system libraries; on Debian or Ubuntu: sudo apt-get install ${missing[*]}" >&2
    fi
fi

# B200, B300, GB200 and GB300 get their libraries, and the torch that those need. The cuda extra needs another.
capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true)
if [[ $extra != *cuda* && $extra != *blackwell* ]] && grep -q '^10\.' <<<"$capabilities"; then
    extras=blackwell${extra:+,$extra}
else
    extras=$extra
fi

stamp=.venv/installed-$extras
if cmp -s pyproject.toml "$stamp"; then exit 0; fi

if [ ! -x .venv/bin/pip ]; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "finback needs Python 3.11 or later; set PYTHON")'
    "$python" -m venv .venv
fi

has() { .venv/bin/python -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }

# The versions of torch that finback is tested with, on a GPU and without one. The blackwell extra has its own.
if [[ $extras != *blackwell* ]] && ! has torch; then
    if nvidia-smi -L >/dev/null 2>&1; then torch=2.11.0; else torch=2.13.0; fi
    .venv/bin/pip install "torch==$torch"
fi
.venv/bin/pip install --editable ".${extras:+[$extras]}"

# A CPU build of torch lacks the compilers with which the tests interpret and compile the GPU kernels.
if [ "$extra" = test ] && [ "$(uname)" = Linux ] && ! has triton; then
    .venv/bin/pip install triton==3.6.0 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.0.*'
fi
cp pyproject.toml "$stamp"
