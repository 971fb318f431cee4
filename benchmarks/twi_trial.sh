#!/usr/bin/env bash
# Fine-tunes whisper-tiny on Twi with three seeds, and prints each run's first and last metrics.
# Usage: benchmarks/twi_trial.sh COMMON_VOICE_TWI_FOLDER OUTPUT_FOLDER [flags for `spmd-asr train`]
set -euo pipefail
corpus=$1 output=$2 here=$(dirname "$0")
shift 2

for seed in 0 1 2; do
  python -m spmd_asr train --gin_file "$here/twi_trial.gin" --gin_param "Run.seed=$seed" \
    --train-data "$corpus/train.tsv" --eval-data "$corpus/test.tsv" --workdir "$output/seed$seed" "$@"
  sed -n '1p;$p' "$output/seed$seed/metrics.jsonl"
done
