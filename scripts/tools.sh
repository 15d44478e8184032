# Installs the tools that the checks need, once, outside the checkout. Source it from the repository root.

TOOLS=${CANDLE_LAYERS_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/candle-layers}
TARGET=${CARGO_TARGET_DIR:-$PWD/target}
mkdir -p "$TOOLS"

# conda_env NAME PACKAGE...: makes $TOOLS/NAME from conda-forge, again whenever the list changes.
conda_env() {
    local prefix=$TOOLS/$1
    shift
    [ "$(cat "$prefix/.installed" 2>/dev/null)" = "$*" ] && return
    command -v micromamba >/dev/null || { echo "micromamba is needed to install: $*" >&2; exit 1; }
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
    echo "$*" >"$prefix/.installed"
}

debian_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

# The oldest supported Rust, with the standard libraries for Apple silicon and Arm Linux.
use_cross_rust() {
    conda_env rust --no-deps rust=1.94.0 \
        rust-std-{x86_64-unknown-linux-gnu,aarch64-apple-darwin,aarch64-unknown-linux-gnu}=1.94.0
    export PATH=$TOOLS/rust/bin:$PATH
}

# Sets PYTHON to an interpreter that has the reference PyTorch and the linters.
use_pytorch() {
    conda_env pytorch python=3.13 pytorch-cpu=2.14.1 numpy safetensors scikit-learn pillow transformers peft ruff mypy
    PYTHON=$TOOLS/pytorch/bin/python
}

# Sets TIMM_PYTHON. timm needs torchvision, which is built only for an older PyTorch.
use_timm() {
    conda_env timm python=3.13 pytorch-cpu=2.10.0 'torchvision=*=cpu*' timm=1.0.27 scikit-learn
    TIMM_PYTHON=$TOOLS/timm/bin/python
}

# Open MPI, and the libclang with which the mpi crate reads its header.
use_mpi() {
    debian_packages libopenmpi-dev openmpi-bin libclang-dev
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
}

# executables CARGO_ARGUMENT...: runs cargo, and prints the path of each program that it builds.
executables() {
    cargo "$@" --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# run_tests COMMAND...: runs a test program, or cargo, with the filters in FILTERS. Each must match a test that passes.
