//! Provides the built-in kernels' PTX. `host/kernels.ptx` is that already compiled, so users need no `rust-src`.

fn main() -> tidegate_build::Result<()> {
    let has_cuda = std::env::var_os("CARGO_FEATURE_CUDA").is_some();
    println!("cargo::metadata=cuda={has_cuda}");
    let kernels = tidegate_build::Builder::new("device/kernels").shipped("host/kernels.ptx");
    // Their results have the same bits on every device.
    kernels.fuse_multiply_add(false).for_gpu(has_cuda).compile()
}
