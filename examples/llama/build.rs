//! Compiles the kernels, in a build with `cuda`.

use tidegate_build::Builder;
use tidegate_build::NvvmArch::{Compute75, Compute80, Compute90};

fn main() -> tidegate_build::Result<()> {
    // 8.0 brings tensor cores for bf16, and 9.0 lets kernels overlap.
    Builder::new("kernels").architectures([Compute75, Compute80, Compute90]).compile()
}
