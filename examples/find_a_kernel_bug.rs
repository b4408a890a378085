//! Finds a missing barrier without a GPU: `cargo run --example find_a_kernel_bug`.
//!
//! A block's threads each put a number in shared memory, and then take their neighbour's. Without a barrier between
//! the two, a GPU is right nearly every time, since most neighbours are in one warp. The simulated device reports it.

use tidegate::{Device, In, Kernel, Kernels, LaunchConfig, Out, Result};
use tidegate_device::prelude::*;

const THREADS: usize = 64;

/// The difference between each number and the one before it.
#[kernel(instances(<false>, <true>))]
fn differences<const HAS_BARRIER: bool>(x: &[u32], out: PerThread<u32>) {
    let (numbers, me) = (shared![u32; THREADS], thread::index_in_block());
    numbers[me].set(x[me]);
    if HAS_BARRIER {
        thread::sync_threads();
    }
    if let Some((_, out)) = out.mine() {
        *out = x[me] - numbers[me.saturating_sub(1)].get();
    }
}

fn attempt<const HAS_BARRIER: bool>() -> Result<Vec<u32>> {
    let device = Device::simulated()?;
    let kernel: Kernel<(In<u32>, Out<u32>)> =
        device.load_kernels(Kernels::SIMULATED_ONLY)?.get(differences::<HAS_BARRIER>)?;
    let stream = device.stream()?;
    let (squares, mut out) =
        (stream.upload(&Vec::from_iter((0..THREADS as u32).map(|i| i * i)))?, stream.alloc(THREADS)?);
    stream.launch(&kernel, LaunchConfig::new(1, THREADS as u32), (&squares, &mut out))?;
    stream.download(&out)
}

fn main() -> Result<()> {
    println!("As first written:\n{}\n", attempt::<false>().expect_err("the race is reported"));
    println!("With the barrier:\n{:?} and so on", &attempt::<true>()?[..6]);
    Ok(())
}
