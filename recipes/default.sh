#!/usr/bin/env bash
# Makes the default bundle and measures it: recipes/default.sh DATA WORK
# docs/training.md says what DATA holds. It takes about two hours on 2 cores, and resumes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
data=$1 work=$2
images=("$data/harmeme" "$data/multioff" "$data/gate")

"$root/run" --help >/dev/null
"$root/.venv/bin/python" "$root/recipes/prepare.py" "$data" "$work"
"$root/run" train "${images[@]}" "$work/drawn.jsonl" "$work/texts.jsonl" --out "$root/models/default"
cat "$root/recipes/card.md" >>"$root/models/default/MODEL_CARD.md"
"$root/run" eval "${images[@]}" "$work/held_out.jsonl" "$data/text/sbic_devtest.jsonl.gz" --out "$work/report"
