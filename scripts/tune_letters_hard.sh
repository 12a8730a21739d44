#!/usr/bin/env bash
# Four trials for each arm of the published comparison, on a seed that the comparison does not use.
# The PRM is scripts/letters_prm.py's, in runs/letters_prm. Further arguments go to `tango-fast experiment`.
set -euo pipefail

trials=()
for arm in tango grpo orm prime prm; do
  own=()
  third=verifier.lr=5e-4
  case $arm in grpo | prm) third=generator.lr=2e-4 ;; esac # no second model trains
  [ "$arm" != prm ] || own=(verifier.kind=prm verifier.model=runs/letters_prm verifier.template=builtin:outcome run.steps=45)
  number=0
  for rate in generator.lr=1.2e-4 generator.lr=3e-4 "$third" generator.lr=1e-3; do
    trials+=(--arm "$arm-$((++number))" "${own[@]}" "$rate")
  done
done
python -m tango_fast experiment letters_hard run.dir=runs/letters_hard_tuning eval.every=0 "$@" --seeds 100 "${trials[@]}"
