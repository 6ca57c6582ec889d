#!/usr/bin/env bash
# Trains on a Spot TPU slice until the run is finished, then deletes the slice. In a clone:
#
#   reformer_jax/tools/launch_tpu.sh NAME ZONE TYPE --workdir=gs://BUCKET/RUN [FLAGS OF train]
#
# A preempted slice is created again. The run is detached on each host, so it outlives ssh and this script,
# and the same command finds it again.
#
#   DATA=gs://BUCKET/data   copies that folder to each host, as data/
#   CREATE_FLAGS=--spot     goes to `queued-resources create`. Empty is on demand
#   RUNTIME=...             is the TPU software version, if not the usual one for TYPE
#   POLL_SECONDS=60
set -euo pipefail
script=reformer_jax/tools/launch_tpu.sh

# Each host runs this, in ~/reformer-jax, with DATA and the flags.
if [ "${1:-}" = --on-host ]; then
  trap 'echo $? >status' EXIT
  if [ ! -e prepared ]; then
    python3 -m pip install --quiet --user uv
    python3 -m uv venv --clear --python 3.12 env
    python3 -m uv pip install --python env --constraint requirements.txt '.[tpu,gcs]'
    [ -z "$2" ] || gcloud storage rsync --recursive "$2" data
    touch prepared
  fi
  env/bin/reformer-jax train --detect-cluster "${@:3}"
  exit
fi

say() { echo "$(date +%T) $*" >&2; }
refuse() {
  echo "error: $*" >&2
  exit 2
}

[ $# -ge 4 ] || refuse "usage: $0 NAME ZONE TYPE --workdir=gs://BUCKET/RUN [FLAGS OF train]"
name=$1 zone=$2 type=$3
shift 3
[[ " $* " =~ \ --workdir[=\ ]gs:// ]] || refuse "a slice's disks end with it. Add --workdir=gs://BUCKET/RUN."
command -v gcloud >/dev/null || refuse "gcloud is missing. Install the Google Cloud CLI, and run gcloud init."
case $type in
  v6e-*) runtime=v2-alpha-tpuv6e ;;
  v5p-*) runtime=v2-alpha-tpuv5 ;;
  v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
  v[234]-*) runtime=tpu-ubuntu2204-base ;;
  *) runtime=${RUNTIME:-} ;;
esac
[ -n "$runtime" ] || refuse "$type is not a type such as v5litepod-16 or v6e-8. If it is a new one, set RUNTIME."

# Packed once, so that editing the clone does not change a run at its next preemption.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
COPYFILE_DISABLE=1 tar -C "$(dirname "$0")/../.." --exclude=__pycache__ -cf "$scratch/reformer-jax.tar" \
  reformer_jax configs pyproject.toml requirements.txt README.md LICENSE

request() { gcloud compute tpus queued-resources "$@" --zone="$zone" --quiet; }
on_hosts() { gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --quiet --command="$1" </dev/null; }

# A host holds ~/reformer-jax.lock while it runs, so a crash or a reboot cannot leave it looking busy.
survey() {
  on_hosts 'if flock -n reformer-jax.lock true
    then echo "host: $(cat reformer-jax/status 2>/dev/null || echo idle)"; else echo "host: running"; fi' 2>"$scratch/ssh"
}

start() {
  gcloud compute tpus tpu-vm scp "$scratch/reformer-jax.tar" "$name": --zone="$zone" --worker=all --quiet &&
    on_hosts "exec 9>reformer-jax.lock; flock -n 9 || exit 0
      mkdir -p reformer-jax && cd reformer-jax && rm -f status || exit
      cmp -s ../reformer-jax.tar code.tar || { rm -f prepared; tar -xf ../reformer-jax.tar; cp ../reformer-jax.tar code.tar; }
      nohup setsid bash $script --on-host $(printf '%q ' "${DATA:-}" "$@") >>train.log 2>&1 </dev/null &"
}

finish() {
  on_hosts 'tail -n 30 reformer-jax/train.log' || true
  request delete "$name" --force || say "$name could not be deleted, and is still billed. Delete it yourself."
  say "$2"
  exit "$1"
}

failures=0 polls=0 before=
while :; do
  # Unlike `describe`, a listing tells a missing slice from a broken connection.
  if listing=$(request list --format='value(name.basename(),state.state)'); then
    state=$(awk -v name="$name" '$1 == name { print $2 }' <<<"$listing")
  else
    [ -n "$before" ] || refuse "gcloud cannot list the TPUs of $zone. Check the zone, and run gcloud init."
    state=UNREACHABLE
  fi
  state=${state:-ABSENT}
  [ "$state" = "$before" ] || say "$name is $state."
  before=$state

  case $state in
    ABSENT)
      # shellcheck disable=SC2086
      request create "$name" --node-id="$name" --accelerator-type="$type" --runtime-version="${RUNTIME:-$runtime}" \
        ${CREATE_FLAGS---spot} || failures=$((failures + 1))
      [ $failures -lt 3 ] || refuse "$name cannot be created. Check the quota for $type in $zone."
      ;;
    SUSPENDED) # Preempted. It cannot be started again, and its request still counts against the quota.
      request delete "$name" --force || true
      failures=0
      ;;
    FAILED)
      request describe "$name" >&2 || true
      request delete "$name" --force || true
      failures=$((failures + 1))
      [ $failures -lt 3 ] || refuse "the request for $name keeps failing. Its description above says why."
      ;;
    ACTIVE)
      if ! hosts=$(survey | grep '^host: '); then
        say "Not every host answers: $(tail -n 1 "$scratch/ssh")"
      elif grep -q running <<<"$hosts"; then
        # A start that lost its connection may have missed some.
        if grep -q idle <<<"$hosts"; then start "$@" || true; fi
        # Only failures in quick succession end the run.
        polls=$((polls + 1))
        [ $polls -lt 30 ] || failures=0
      elif ! grep -qv 'host: 0' <<<"$hosts"; then
        finish 0 "The run is finished."
      else
        grep -q '[0-9]' <<<"$hosts" && failures=$((failures + 1))
        [ $failures -lt 3 ] || finish 1 "The run failed three times in a row. Its checkpoints are in the bucket."
        say "Starting. To watch: gcloud compute tpus tpu-vm ssh $name --zone=$zone --command='tail -f reformer-jax/train.log'"
        polls=0
        start "$@" || true
      fi
      ;;
  esac
  sleep "${POLL_SECONDS:-60}"
done
