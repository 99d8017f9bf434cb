# Sourced by the scripts beside it.

# Runs a command that downloads, up to four times.
retry() {
  local pause
  for pause in 5 20 60; do
    "$@" && return
    echo "Trying again in $pause s: $*" >&2
    sleep "$pause"
  done
  "$@"
}
