# What launcher_ssh() and launcher_slurm() run on the far machine, in a login shell. It is POSIX sh.
#
# `commands.py` puts the variables and the functions `before` and `start` in front of this text. The
# first argument is the PATH from before the login, and the others are for Python. The session's
# bytes come on descriptor 7. `explaining.py` reads the lines that begin with "kerasfleet:".

set +eu
PATH=$PATH:$1
shift

say() { printf '\nkerasfleet: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }

# Runs a command on the descriptor $1, and ends it once the session has gone. Without a terminal,
# ssh sends no signal then, and neither a download nor a job in a queue reads its input.
watched() {
  input=$1
  shift
  "$@" <&"$input" 7<&- &
  job=$!
  (
    trap '' PIPE
    while sleep 1 2>/dev/null && kill -0 "$job" 2>/dev/null; do
      printf '\000' >&2 || kill "$job"
    done
  ) >/dev/null 7<&- &
  watcher=$!
  wait "$job"
  status=$?
  kill "$watcher" 2>/dev/null
  return "$status"
}

# Sets `extra` to the backend's variant for the cards. A login node cannot tell what a job will get,
# so a job has CUDA 12, which every later driver runs too.
choose_cuda() {
  extra=
  case $cards in
    none) ;;
    some) extra=$cuda12 ;;
    *)
      [ "${CUDA_VISIBLE_DEVICES-0}" ] || return
      driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || return
      case $driver in [0-9]*) driver=${driver%%.*} ;; *) return ;; esac
      [ "$driver" -ge 525 ] || fail "old driver $driver"
      extra=$cuda12
      # CUDA 13 has dropped the cards before Turing. What is installed already is kept.
      if [ "$cuda13" ] && [ "$driver" -ge 580 ] && [ ! -x "$stem$cuda12/bin/python" ] &&
        ! nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -q -e '^[1-6]\.' -e '^7\.[0-4]'; then
        extra=$cuda13
      fi
      ;;
  esac
}

# Gives the finished folder $1 the name $2, unless another session was quicker. A link is made in
# one step, also on NFS, so no lock is needed and no half-made folder ever has a name.
publish() {
  [ -x "$2/bin/$3" ] || rm -f "$2"
  ln -sn "$1" "$2" 2>/dev/null && touch "$1/published"
}

find_uv() {
  for uv in "$(command -v uv)" "$HOME/.local/bin/uv" "$cache/uv/bin/uv"; do
    [ -x "$uv" ] && return
  done
  pip=python3
  if ! python3 -m pip --version >/dev/null 2>&1; then
    pip=$work/pip/bin/python
    python3 -m venv "$work/pip" >&2 || fail "no uv"
  fi
  watched 0 "$pip" -m pip install --no-cache-dir --disable-pip-version-check --no-input \
    --target "$work/uv" uv >&2 || fail "no uv"
  publish "$work/uv" "$cache/uv" uv
}

remove_unpublished() {
  for part in "$1"/*; do
    [ -e "$part/published" ] || rm -rf "$part"
  done
  rmdir "$1" 2>/dev/null
}

set_up() (
  say "installing $backend${extra:+[$extra]}==$version $others and Python $python_version in $cache, on $(uname -n)"
  mkdir -p "$cache/builds" && work=$(mktemp -d "$cache/builds/XXXXXXXX") || fail "no set-up"
  trap 'remove_unpublished "$work"' EXIT
  trap 'exit 1' HUP INT PIPE TERM
  # A set-up that was killed outright could not tidy up.
  find "$cache/builds" -mindepth 1 -maxdepth 1 -mtime +0 | while read -r old; do
    remove_unpublished "$old"
  done
  export TMPDIR="$work/tmp" UV_CACHE_DIR="$cache/downloads" UV_PYTHON_INSTALL_DIR="$cache/python"
  export UV_COMPILE_BYTECODE=1 NO_COLOR=1 PYTHONDONTWRITEBYTECODE=1
  unset PYTHONHOME PYTHONPATH
  mkdir "$TMPDIR" || fail "no set-up"
  find_uv
  watched 0 "$uv" venv --no-project --python "$python_version" "$work/venv" &&
    watched 0 "$uv" pip install --python "$work/venv/bin/python" \
      "$backend${extra:+[$extra]}==$version" $others || fail "no set-up"
  # A Python that uv has downloaded has no bytecode, and later starts write none.
  "$work/venv/bin/python" -m compileall -qq "$UV_PYTHON_INSTALL_DIR"
  # On a full disk, older Pythons write half a file of bytecode and do not say so.
  if ! cp "$work/venv/pyvenv.cfg" "$TMPDIR"; then
    find "$UV_PYTHON_INSTALL_DIR" -name '*.pyc' -delete 2>/dev/null
    fail "no set-up"
  fi
  publish "$work/venv" "$stem$extra" python
  say installed
)

before || fail "before failed"
if [ "$python" ]; then
  case $python in "~/"*) python=$HOME/${python#"~/"} ;; esac
  start "$python" "$@"
else
  cache=${XDG_CACHE_HOME:-$HOME/.cache}/kerasfleet
  stem=$cache/$name-$(uname -m)-
  export CUDA_CACHE_PATH="${CUDA_CACHE_PATH:-$cache/cuda}" KERAS_HOME="$cache/keras"
  choose_cuda
  [ -x "$stem$extra/bin/python" ] || set_up || exit 1
  start "$stem$extra/bin/python" -I "$@"
fi
