//! Compiles the kernels, in a build with `cuda`.

use tidegate_build::Builder;
use tidegate_build::NvvmArch::{Compute75, Compute80, Compute90, Compute90a};

fn main() -> tidegate_build::Result<()> {
    // 8.0 brings tensor cores for bf16, 9.0 lets kernels overlap, and only Hopper itself has `wgmma`.
    Builder::new("kernels").architectures([Compute75, Compute80, Compute90, Compute90a]).compile()
}
