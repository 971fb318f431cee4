#!/usr/bin/env bash
# Tunes whisper-tiny on spoken digits, and distils it to two decoder layers with and without the KL term.
# Usage: benchmarks/fsdd_trial.sh FSDD_FOLDER OUTPUT_FOLDER
set -euo pipefail
corpus=$1 output=$2 here=$(dirname "$0")

train() {
  python -m spmd_asr train --gin_file "$here/fsdd_trial.gin" --workdir "$output/$1" "${@:2}" \
    --train-data "$corpus/train.jsonl" --eval-data "$corpus/test.jsonl"
  grep eval/ "$output/$1/metrics.jsonl"
}

python "$here/short_window.py" openai/whisper-tiny 2 "$output/tiny_2s"
train teacher --model "$output/tiny_2s" --steps 80 --learning-rate 1e-4
for weight in 1 0; do
  train "student_kl_$weight" --model "$output/teacher" --steps 60 --learning-rate 1e-4 \
    --gin_param Distillation.decoder_layers=2 --gin_param "Model.freeze=['encoder']" \
    --gin_param "Distillation.kl_weight=$weight" --gin_param Evaluation.at_start=True
done
