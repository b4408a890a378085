use tidegate_build::NvvmArch::{Compute75, Compute80, Compute90a};

fn main() -> tidegate_build::Result<()> {
    tidegate_build::Builder::new("kernels").architectures([Compute75, Compute80, Compute90a]).compile()
}
