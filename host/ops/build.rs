//! Provides the kernels' code. `ops.ptx` and `ops.cubins` are that already compiled, so users need no `rust-src`.

use tidegate_build::NvvmArch::{Compute80, Compute90a};

fn main() -> tidegate_build::Result<()> {
    tidegate_build::Builder::new("../../device/ops/kernels")
        .architectures([Compute80, Compute90a])
        .shipped("ops.ptx")
        .compile()
}
