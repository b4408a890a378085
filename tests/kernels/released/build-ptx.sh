#!/bin/sh
# Compiles the crate in kernels/ to kernels.ptx. It needs `rustup component add rust-src`.
set -eu
cd "$(dirname "$0")"

# Cargo writes the file only when it compiles, so make sure that it does.
touch kernels/src/lib.rs
RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Ctarget-cpu=sm_75 cargo rustc --package released-kernels --profile kernels \
    --target nvptx64-nvidia-cuda -Zbuild-std=core --crate-type staticlib -- --emit=asm="$PWD/kernels.ptx"
