# shellcheck shell=bash
# Shared by the scripts in this folder: moves to the repository's root, and installs what is missing.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Downloads that outlive a checkout.
cache=${TILEWISE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tilewise}
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}

# shellcheck disable=SC2034
build_packages=(g++ cmake ninja-build ccache libtrilinos-kokkos-dev)

# Whether to check the full product of kernels, types and chips, as a release does.
is_exhaustive() { [[ ${TILEWISE_EXHAUSTIVE:-} == 1 ]]; }

# shellcheck disable=SC2034
if is_exhaustive; then
  conformance_sample=()
  sampled_kernels=.
else
  # Catch2's filter, for a run of the conformance suite that repeats the schedule of another run.
  conformance_sample=('[sample]')
  # For the models and for AMD: every tile policy in fp16 and fp8, bf16 at one head size, and the
  # common algorithm's split fp32.
  sampled_kernels='_f16_|_bf16_d128|_e4m3_|_f32_matrix'
fi

# Announces a step, with the time that the script and its finished children have taken so far.
step() {
  local stat
  read -ra stat <"/proc/$$/stat"
  printf '\n== %s (after %d s, %d s of CPU)\n' "$*" "$SECONDS" \
    $(((stat[13] + stat[14] + stat[15] + stat[16]) / $(getconf CLK_TCK)))
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# with_lock <name> <command>...: runs the command while no concurrent script holds that lock.
with_lock() {
  mkdir -p "$cache"
  (flock 9; "${@:2}") 9>"$cache/$1.lock"
}

# Installs the Debian packages that are missing. On another system it can only name them.
need_packages() { with_lock apt install_packages "$@"; }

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
  need_packages "${build_packages[@]}" "$catch2" libbenchmark-dev libdlpack-dev python3
}

# Enters a virtual environment in the cache, with the packages of these requirement files.
need_python() {
  with_lock pip install_python "$@"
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

# need_conda <folder> <package>...: installs packages of conda-forge into a folder of their own.
need_conda() {
  local folder=$1
  shift
  [[ $(cat "$folder/.installed" 2>/dev/null) == "$*" ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "These come from conda-forge, which needs micromamba on PATH: $*" >&2
    return 1
  fi
  step "Installing from conda-forge into $folder: $*"
  rm -rf "$folder"
  with_lock conda \
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
  echo "$*" >"$folder/.installed"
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
  [[ -n $(list_mirrors) ]] || with_lock apt as_root apt-get -qq update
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

# configure <preset> [-B <folder>] [cmake arguments]
configure() { cmake --preset "$@" --log-level=NOTICE --no-warn-unused-cli >/dev/null; }

# build <preset> [-B <folder>] [cmake arguments] [--target <target>...]
build() {
  local folder=build/$1 arguments=()
  if [[ ${2:-} == -B ]]; then folder=$3; fi
  while (($#)) && [[ $1 != --target ]]; do
    arguments+=("$1")
    shift
  done
  step "Building $folder"
  configure "${arguments[@]}"
  cmake --build "$folder" "$@"
}

# run_ctest <folder> [labels to leave out, as a regex] [ctest arguments]
run_ctest() {
  local left_out=${2:-none}
  is_exhaustive || left_out+='|exhaustive'
  ctest --test-dir "$1" --label-exclude "^($left_out)$" --no-tests=error --output-on-failure \
    --parallel "$CMAKE_BUILD_PARALLEL_LEVEL" "${@:3}"
}

# tidy [clang-tidy's arguments]: lints the files that standard input lists. It is easily shared
# between cores, so it runs at the lowest priority and fills the gaps that other stages leave.
tidy() {
  local effort=()
  # The static analyser's limit on the paths that it explores in a function. Its default is 225000.
  is_exhaustive || effort=(--extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=30000})
  nice -n 19 xargs --max-procs "$CMAKE_BUILD_PARALLEL_LEVEL" -I {} \
    clang-tidy-22 --quiet "${effort[@]}" {} "$@" 2>&1 | sed '/ generated/d'
}

# build_wheel <folder> [arguments of python -m build]: prints its output only if it fails.
build_wheel() {
  local log
  # The compilers go by the names that CMake would find, which are part of ccache's key.
  log=$(CC=${CC:-cc} CXX=${CXX:-c++} python -m build --no-isolation --outdir "$@" 2>&1) ||
    { echo "$log" && return 1; }
  grep -E '^(Tilewise |  Left out )' <<<"$log"
}

# install_alone <wheel> <folder>: installs a wheel into a new environment that has nothing else.
install_alone() {
  python -m venv --without-pip "$2"
  pip --python "$2/bin/python" install --quiet --no-index "$1"
}
