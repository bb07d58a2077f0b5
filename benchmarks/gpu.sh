#!/bin/sh
# Proves a GPU on a machine without internet: sh benchmarks/gpu.sh RESULTS [options of gpu.py]
# Run `make gpu-kit` first, on any machine with internet, and copy the whole checkout over.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

for wheel in "$root"/build/gpu-kit/*.whl; do
    [ -f "$wheel" ] || { echo "build/gpu-kit has no wheels: run make gpu-kit on a machine with internet." >&2; exit 2; }
    "$python" -m zipfile --extract "$wheel" "$site" &
done
wait
unset PYTHONDONTWRITEBYTECODE  # or each of the many processes compiles MONAI again
PYTHONPATH="$site:$root/bundle/scripts" "$python" "$root/benchmarks/gpu.py" "$@"
