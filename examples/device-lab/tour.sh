#!/bin/sh
# Starts a lab of two hosts and four pretend phones in a temporary folder, puts it to work, and removes it.
set -eu
command -v matchyard >/dev/null || { echo "Put matchyard on the PATH first." >&2; exit 1; }
lab=$(mktemp -d)
started=
trap 'kill $started 2>/dev/null || true; wait; rm -rf "$lab"' EXIT
trap 'exit 130' INT TERM
cp -R "$(dirname "$0")/." "$lab"
cd "$lab"
export MATCHYARD_REMOTE="unix:$lab/socket" XDG_DATA_HOME="$lab"

step() { printf '\n# %s\n' "$1"; }

matchyard server --listen "$MATCHYARD_REMOTE" --http off --config lab.toml 2>>farm.log &
started=$!
for rack in rack-1 rack-2; do
  matchyard bot --id $rack --slots 2 -w pool lab \
    --device-probe "sh probe.sh phones/$rack" --before-lease "sh reset.sh phones/$rack" 2>>farm.log &
  started="$started $!"
done
until [ "$(matchyard fleet list 2>/dev/null | grep -c idle)" = 2 ]; do
  for process in $started; do kill -0 "$process" || { cat farm.log >&2; exit 1; }; done
  sleep 0.2
done

step "The phones that the probes found"
matchyard fleet devices --pool lab

step "One benchmark on each model"
jobs=$(matchyard job submit --preset android-lab --each device:phone:model --group nightly \
  --input benchmark --output result.txt --wait -- sh bench.sh nightly)
for job in $jobs; do cat "$(matchyard job outputs "$job" "results/$job")"; done

step "Build, test on each model and report, as one submission that needs no client afterwards"
report=$(matchyard job pipeline nightly.toml --group pipeline | tail -n 1)
matchyard job wait --group pipeline
cat "$(matchyard job outputs "$report" results)"

step "Old against new, back to back on one phone"
jobs=$(matchyard job submit -p device:phone:model pixel-8 --input benchmark --wait \
  --then 'sh bench.sh new' -- sh bench.sh old)
for job in $jobs; do matchyard job logs "$job"; done

step "A phone that fails its reset goes out of service, and its job waits at no cost in attempts"
touch phones/rack-1/R5CT10.stuck
matchyard fleet drain rack-2 --device RFCW21 --reason charging
job=$(matchyard job submit -p device:phone:model pixel-8 --max-attempts 1 --input benchmark -- sh bench.sh urgent)
until matchyard fleet devices | grep quarantined; do sleep 0.2; done
matchyard job why "$job"
matchyard fleet resume rack-2 --device RFCW21
matchyard job logs -f "$job"

step "A script on every host, one at a time"
matchyard fleet run --pool lab --serial --show-output check.sh

step "What happened on rack-1"
matchyard fleet history rack-1
