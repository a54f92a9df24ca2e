# shellcheck shell=bash
# Finds the programs that development needs, and installs the missing ones. Sourced by scripts/dev.

# Postgres runs as another user when we are root, and that user cannot read root's home.
if [ "$(id -u)" = 0 ]; then
  tools=/var/cache/outbox-relay
else
  tools=${XDG_CACHE_HOME:-$HOME/.cache}/outbox-relay
fi

die() {
  echo "scripts/dev: $*" >&2
  exit 1
}

# Prints the first of the given folders that holds the program.
folder_with() {
  local program=$1 folder
  shift
  for folder in "$@"; do
    if [ -x "$folder/$program" ]; then
      echo "$folder"
      return
    fi
  done
  return 1
}

folder_on_path() {
  local found
  found=$(command -v "$1") && dirname "$(readlink -f "$found")"
}

conda_install() {
  local name=$1 package=$2 manager
  manager=$(command -v micromamba || command -v conda) || return 1
  echo "installing $package from conda-forge into $tools/$name" >&2
  "$manager" create -y -q -p "$tools/$name" --override-channels -c conda-forge "$package" >&2
}

apt_install() {
  local sudo=()
  command -v apt-get >/dev/null || return 1
  [ "$(id -u)" = 0 ] || sudo=(sudo -n)
  echo "installing $* with apt" >&2
  "${sudo[@]}" apt-get update -qq >&2 &&
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

find_postgres() {
  local system=()
  if [ "${DEV_SERVERS:-}" != conda ]; then
    mapfile -t system < <(printf '%s\n' /usr/lib/postgresql/*/bin /usr/pgsql-*/bin | sort -rV)
    system+=("$(folder_on_path initdb)")
  fi
  folder_with initdb "${system[@]}" "$tools/postgresql/bin"
}

find_rabbitmq() {
  local system=()
  # Debian's wrappers on PATH act on the machine's own node; the real scripts are under /usr/lib.
  [ "${DEV_SERVERS:-}" = conda ] || system=(/usr/lib/rabbitmq/bin "$(folder_on_path rabbitmq-env)")
  folder_with rabbitmq-server "${system[@]}" "$tools/rabbitmq/lib/rabbitmq/sbin"
}

need_servers() {
  if [ -z "${PG_BIN:-}" ]; then
    find_postgres >/dev/null || conda_install postgresql postgresql=18 || apt_install postgresql || true
    PG_BIN=$(find_postgres) ||
      die "install PostgreSQL 14 or later (apt install postgresql), or set PG_BIN to the folder of initdb"
  fi
  if [ -z "${RABBITMQ_BIN:-}" ]; then
    find_rabbitmq >/dev/null || conda_install rabbitmq rabbitmq-server=4.2 || apt_install rabbitmq-server || true
    RABBITMQ_BIN=$(find_rabbitmq) ||
      die "install RabbitMQ 3.10 or later (apt install rabbitmq-server), or set RABBITMQ_BIN to the folder of rabbitmq-server"
  fi
  # A conda environment brings its own Erlang.
  if [ -x "$RABBITMQ_BIN/../../../bin/erl" ]; then PATH=$RABBITMQ_BIN/../../../bin:$PATH; fi
  export PG_BIN RABBITMQ_BIN PATH
}

# need PROGRAM [PACKAGE]: the package has the program's name, in Debian and on conda-forge, or else is on conda-forge only.
need() {
  PATH=$PATH:/usr/sbin:$tools/$1/bin
  command -v "$1" >/dev/null || { [ $# = 1 ] && apt_install "$1"; } || conda_install "$1" "${2:-$1}" || true
  command -v "$1" >/dev/null || die "install $1 and run this again"
}

# need_python FOLDER MODULE PACKAGE...: a virtual environment in which that module can be imported.
need_python() {
  local folder=$1 module=$2
  shift 2
  ! "$folder/bin/python" -c "import $module" 2>/dev/null || return 0
  python3 -m venv --clear "$folder" >/dev/null 2>&1 || { apt_install python3-venv && python3 -m venv --clear "$folder"; } ||
    die "install Python 3 with its venv module"
  "$folder/bin/pip" install -q "$@"
}

# The tests check streams with clients that we did not write, and run the manual's worker.
need_stream_clients() {
  export STREAM_CLIENTS=$PWD/target/stream-clients
  need npm
  need_python "$STREAM_CLIENTS" psycopg rstream==1.1.1 'psycopg[binary]>=3.2,<4'
  [ -e "$STREAM_CLIENTS/node_modules" ] || npm install --silent --prefix "$STREAM_CLIENTS" rabbitmq-stream-js-client@1.0.0
}
