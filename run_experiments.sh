#!/usr/bin/env bash
# Sets up .venv and runs an experiment. `./run_experiments.sh list` prints the usage.
# The experiments themselves are in experiments/.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
python_version=$(<"$root/.python-version")
[[ -z ${ADVDET_DATA:-} || $ADVDET_DATA == [/~]* ]] || export ADVDET_DATA=$PWD/$ADVDET_DATA

# find_python [CANDIDATE]: prints CANDIDATE, or else $PYTHON, if it has the required version.
find_python() {
  local python
  for python in "$@" "${PYTHON:-python$python_version}"; do
    if [[ $("$python" --version 2>/dev/null) == "Python $python_version."* ]]; then
      echo "$python"
      return
    fi
  done
  echo "run_experiments.sh: Python $python_version is required; set PYTHON to its path." >&2
  return 2
}

# prepare_environment DIRECTORY FINGERPRINT INSTALL_FUNCTION
# Does nothing if the stored fingerprint starts with FINGERPRINT.
prepare_environment() {
  [[ $(cat "$1/.ready" 2>/dev/null) != "$2"* ]] || return 0
  local python
  python=$(find_python)
  echo "Installing into $1" >&2
  [[ -x $1/bin/pip$python_version ]] || "$python" -m venv --clear "$1"
  "$3" "$1/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile
  echo "$2" >"$1/.ready"
}

install_project() {
  "$@" --constraint "$root/constraints.txt" --editable "${root}[$extras]"
}

install_peers() {
  "$@" --requirement "$root/benchmarks/peers.txt"
  "$@" --no-deps pytorchyolo==1.8.0 ultralytics==8.4.277
}

# prepare_project [MORE_EXTRAS]
# They end the fingerprint, so an environment that has them is also up to date without them.
prepare_project() {
  local extras=test,hub${1:+,$1}
  if nvidia-smi --list-gpus 2>/dev/null | grep -q ^GPU; then extras=cuda,$extras; fi
  prepare_environment "$venv" "$root $(cat "$root"/{setup.py,constraints.txt} | cksum) $extras" install_project
}

# run_python_module MODULE ARGUMENT...: in .venv and the repository root, or only prints that.
run_python_module() {
  if $dry_run; then
    printf '%q ' "$venv/bin/python" -m "$@"
    echo
  else
    cd "$root"
    exec "$venv/bin/python" -m "$@"
  fi
}

# run_experiments PYTHON ARGUMENT...: in the caller's directory, which --out is relative to.
run_experiments() {
  PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} "$1" -P -m experiments "${@:2}"
}

test_extras=torch,recipes # PyTorch is large, and no experiment needs it
name=${1:-} dry_run=false arguments=()
for argument in "${@:2}"; do
  [[ $argument == --dry_run ]] || arguments+=("$argument")
done
for argument in "$@"; do
  case $argument in
    --dry_run) dry_run=true ;;
    -h | --help) name=list ;;
  esac
done
set -- ${name:+"$name"} ${arguments[@]+"${arguments[@]}"}

case $name in
  setup)
    [[ ${2:-} == --test ]] || test_extras=
    $dry_run || prepare_project "$test_extras"
    ;;
  test)
    $dry_run || prepare_project "$test_extras"
    run_python_module pytest --numprocesses=2 --dist=worksteal "${@:2}"
    ;;
  benchmark)
    $dry_run || prepare_project
    # The baseline section has no peer.
    $dry_run || [[ ${2:-} == baseline && ${3:--} == -* ]] ||
      prepare_environment "$root/.venv-peers" "$(cksum <"$root/benchmarks/peers.txt")" install_peers
    run_python_module benchmarks "${@:2}"
    ;;
  *)
    python=$(find_python "$venv/bin/python")
    if $dry_run || [[ $name == list ]]; then
      run_experiments "$python" "$@" --dry_run
    else
      run_experiments "$python" "$@" --dry_run >/dev/null # refuses a wrong name before installing
      prepare_project
      run_experiments "$venv/bin/python" "$@"
    fi
    ;;
esac
