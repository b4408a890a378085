fn main() -> tidegate_build::Result<()> {
    tidegate_build::compile("../../../examples/python/kernels")
}
