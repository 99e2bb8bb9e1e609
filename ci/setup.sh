# shellcheck shell=bash
# Shared by the scripts in this folder: moves to the repository's root, and installs what is missing.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Downloads that outlive a checkout.
cache=${TILEWISE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tilewise}
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}

# shellcheck disable=SC2034
build_packages=(g++ cmake ninja-build ccache libtrilinos-kokkos-dev)

step() { printf '\n== %s\n' "$*"; }

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# in_turn <name> <command>...: keeps scripts that run side by side from installing one thing at once.
in_turn() {
  mkdir -p "$cache"
  (flock 9; "${@:2}") 9>"$cache/$1.lock"
}

# Installs the Debian packages that are missing. On another system it can only name them.
need_packages() { in_turn apt install_packages "$@"; }

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu. Install your system's forms of: $*" >&2
    return
  fi
  local package missing=()
  for package in "$@"; do
    # shellcheck disable=SC2016
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  step "Installing with apt-get: ${missing[*]}"
  as_root apt-get -qq update
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

need_test_packages() {
  # Catch2 3 has another package name than Catch2 2.
  local catch2=catch2
  if apt-cache show libcatch2-dev 2>/dev/null | grep -q '^Version'; then catch2=libcatch2-dev; fi
  need_packages "${build_packages[@]}" "$catch2" libbenchmark-dev libdlpack-dev
}

# Enters a virtual environment in the cache, with the packages of these requirement files.
need_python() {
  in_turn pip install_python "$@"
  export PATH=$cache/venv/bin:$PATH
  # Packages are installed with no bytecode. Unless it is kept, each start compiles PyTorch again.
  export PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$cache/bytecode
}

install_python() {
  if [[ ! -x $cache/venv/bin/pip ]]; then
    need_packages python3 python3-venv
    python3 -m venv "$cache/venv"
  fi
  local file stamp
  for file in "$@"; do
    stamp=$cache/venv/installed-${file//\//-}
    cmp -s "$file" "$stamp" && continue
    step "Installing $file into $cache/venv"
    "$cache/venv/bin/pip" install --quiet --no-compile --requirement "$file"
    cp "$file" "$stamp"
  done
}

# unpack_debian <suite> <folder> <package>...
# Unpacks packages of another Debian release into a folder, and leaves the system as it is.
unpack_debian() {
  local suite=$1 folder=$2 state mirror archive
  shift 2
  [[ -e $folder/.unpacked-$1 ]] && return
  step "Unpacking from Debian $suite: $*"
  state=$(mktemp -d)
  # shellcheck disable=SC2016
  list_mirrors() { apt-get indextargets --format '$(REPO_URI)' 'Label: Debian'; }
  [[ -n $(list_mirrors) ]] || in_turn apt as_root apt-get -qq update
  mirror=$(list_mirrors | sed -n 1p)
  mkdir -p "$state/lists/partial" "$state/empty" "$folder"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
    >"$state/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$state/sources.list"
    -o "Dir::Etc::SourceParts=$state/empty" -o "Dir::State::Lists=$state/lists"
    -o "Dir::Cache=$state" -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  (cd "$state" && "${apt[@]}" download "$@")
  for archive in "$state"/*.deb; do dpkg -x "$archive" "$folder"; done
  rm -rf "$state"
  touch "$folder/.unpacked-$1"
}

# The value of TILEWISE_ONLY_SHAPE that suits this processor.
widest_shape() {
  if grep -qsw avx512vl /proc/cpuinfo; then
    echo Avx512
  elif grep -qsw avx2 /proc/cpuinfo; then
    echo Avx2
  else
    echo Portable
  fi
}

has_bf16_instructions() { grep -qsw avx512_bf16 /proc/cpuinfo; }

# build <preset> [-B <folder>] [cmake arguments]
build() {
  local preset=$1 folder=build/$1
  shift
  if [[ ${1:-} == -B ]]; then folder=$2; fi
  step "Building $folder"
  cmake --preset "$preset" --log-level=WARNING --no-warn-unused-cli "$@" >/dev/null
  cmake --build "$folder"
}
