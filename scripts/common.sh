# shellcheck shell=bash
# Sourced by the other scripts. It moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache="${XDG_CACHE_HOME:-$HOME/.cache}/headwise"
# Python packages for tests and linters, kept apart from the user's own.
# shellcheck disable=SC2034
tools="$cache/tools"

# Each commit has another quarter of the long sweeps. With an empty value, all cases run.
sample_the_sweeps() {
  export HEADWISE_SAMPLE=${HEADWISE_SAMPLE-$(git rev-list --count HEAD 2>/dev/null || true)}
}

say() { printf '\n== %s\n' "$*"; }

die() {
  printf '%s: %s\n' "$(basename "$0")" "$*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

libtorch_root() { cmake -P cmake/LocateLibTorch.cmake; }

# Installs Debian packages if it may. Otherwise it names them, and fails.
install_packages() {
  (($# > 0)) || return 0
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  if ! has apt-get || { ((EUID != 0)) && ! { has sudo && { [[ -t 0 ]] || sudo -n true; }; }; }; then
    echo "Please install these packages (as Debian names them): $*" >&2
    return 1
  fi
  say "Installing with apt: $*"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# need COMMAND:PACKAGE... installs the packages of the commands that are missing.
need() {
  local pair missing=()
  for pair; do
    has "${pair%:*}" || missing+=("${pair#*:}")
  done
  install_packages "${missing[@]}" || die "cannot go on without: ${missing[*]}"
}

# build TARGET..., with as many jobs as the cores and memory allow: each takes up to 2.5 GB.
build() {
  local jobs
  jobs=$(awk -v cores="$(nproc)" \
    '/MemTotal/ { n = int($2 / 2500000); print (n < 1 ? 1 : n < cores ? n : cores) }' /proc/meminfo)
  cmake --preset default --log-level=WARNING >/dev/null
  cmake --build --preset default --parallel "$jobs" --target "$@"
}
