//! Chapter 2: has the simulated device find a missing barrier.

use tidegate::{Device, LaunchConfig, Result};

fn reverse_numbers(with_barrier: bool) -> Result<Vec<u32>> {
    // A new device each time, since a bug in a kernel faults the one that ran it.
    let device = Device::simulated()?;
    let module = device.load_kernels(tidegate::include_kernels!())?;
    let kernel = if with_barrier { module.get(kernels::reverse)? } else { module.get(kernels::reverse_racy)? };

    let stream = device.stream()?;
    let mut numbers = stream.upload(&Vec::from_iter(0..64))?;
    stream.launch(&kernel, LaunchConfig::new(1, 64), (&mut numbers,))?;
    stream.download(&numbers)
}

fn main() -> Result<()> {
    let error = reverse_numbers(false).expect_err("the bug is reported");
    println!("Without the barrier:\n{error}\n");
    println!("With it: {:?} and so on", &reverse_numbers(true)?[..4]);
    Ok(())
}
