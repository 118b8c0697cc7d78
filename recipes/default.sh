#!/usr/bin/env bash
# Makes the default bundle: recipes/default.sh DATA WORK
# docs/training.md says what DATA holds. It takes about three hours on 2 cores, and resumes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
data=$1 work=$2

"$root/run" --help >/dev/null
"$root/.venv/bin/python" "$root/recipes/prepare.py" "$data" "$work"
set -a && . "$root/recipes/default.env" && set +a
"$root/run" train "$work"/{real,drawn,texts}.jsonl --out "$root/models/default" \
    --warm-up "$work/first.jsonl" --warm-up "$work/second.jsonl"
"$root/.venv/bin/python" "$root/recipes/threats.py" "$root/models/default"
cat "$root/recipes/card.md" >>"$root/models/default/MODEL_CARD.md"
