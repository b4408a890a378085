//! Compiles the kernel crates, in a build with `cuda`.

use tidegate_build::{Builder, NvvmArch};

fn main() -> tidegate_build::Result<()> {
    Builder::new("arrays").name("arrays").compile()?;
    Builder::new("corpus").name("corpus").compile()?;
    Builder::new("rust_cuda").name("rust_cuda").compile()?;
    Builder::new("semantics").name("semantics").compile()?;
    Builder::new("recent").name("for_75").compile()?;
    Builder::new("recent").name("for_90").architectures([NvvmArch::Compute75, NvvmArch::Compute90]).compile()?;
    let all = [NvvmArch::Compute75, NvvmArch::Compute80, NvvmArch::Compute90a];
    Builder::new("pipelines").name("pipelines").architectures(all).compile()?;
    let both = [NvvmArch::Compute75, NvvmArch::Compute80];
    Builder::new("features").name("features").architectures(both).compile()?;
    Builder::new("../../benches/rust_kernels").name("timed").architectures(both).compile()
}
