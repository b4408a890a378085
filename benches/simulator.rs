//! What it costs the host to run kernels on the simulated device, whichever device was chosen.

#[path = "../tests/support/heap.rs"]
mod heap;
pub mod support;

use std::time::{Duration, Instant};

use criterion::Criterion;
use support::{group, timed};
use test_kernels::corpus::reductions::tree_sum;
use test_kernels::features::threads::{barriers, shuffles};
use test_kernels::timed::{TILE, tiled_product, vector_add};
use tidegate::{Device, Kernels, LaunchConfig, Module, Result, Simulation, SimulationOptions, Stream};

fn open(options: SimulationOptions) -> Result<(Module, Stream)> {
    let device = Simulation::new(options)?.devices()[0].clone();
    Ok((device.load_kernels(Kernels::SIMULATED_ONLY)?, device.stream()?))
}

fn time(stream: &Stream, launch: impl FnOnce() -> Result<()>) -> Duration {
    let start = Instant::now();
    launch().and_then(|()| stream.synchronize()).unwrap();
    start.elapsed()
}

fn speed(criterion: &mut Criterion, name: &str, options: SimulationOptions) -> Result<()> {
    const ROUNDS: usize = 1000;
    const SIDE: usize = 256;
    let (module, stream) = &open(options)?;
    let mut group = group(criterion, stream.device(), name);
    for (name, kernel) in [("barrier", module.get(barriers)?), ("shuffle", module.get(shuffles)?)] {
        for threads in [256, 1024] {
            let launch = || stream.launch(&kernel, LaunchConfig::new(1, threads), (ROUNDS as u32,));
            timed(&mut group, &format!("{name}, each of {threads} threads"), ROUNDS * threads as usize, || {
                time(stream, launch)
            });
        }
    }

    let (x, mut y) = (stream.upload(&vec![0.5; SIDE * SIDE])?, stream.alloc(SIDE * SIDE)?);
    let (add, config) = (module.get(vector_add)?, LaunchConfig::for_elements(x.len()));
    timed(&mut group, "vector add, each thread", x.len(), || {
        time(stream, || stream.launch(&add, config, (&x, &x, &mut y)))
    });
    let (product, config) =
        (module.get(tiled_product)?, LaunchConfig::new([(SIDE / TILE) as u32; 2], [TILE as u32; 2]));
    timed(&mut group, "256 by 256 product", 1, || {
        time(stream, || stream.launch(&product, config, (&x, &x, &mut y, SIDE)))
    });
    Ok(())
}

/// A reduction in shared memory, which touches four bytes of output for each block.
fn memory() -> Result<()> {
    let (module, stream) = open(SimulationOptions::new())?;
    for blocks in [10, 1000, 20_000] {
        let (kernel, x, mut sums) = (module.get(tree_sum::<false>)?, stream.alloc(0)?, stream.alloc(blocks as usize)?);
        let peak = heap::peak_during(|| {
            _ = time(&stream, || stream.launch(&kernel, LaunchConfig::new(blocks, 128), (&x, &mut sums)))
        });
        println!("{blocks} blocks of 128 threads, checked: {} KiB of heap at most", peak >> 10);
    }
    Ok(())
}

fn kernels(criterion: &mut Criterion, _: &Device) {
    speed(criterion, "checked", SimulationOptions::new()).unwrap();
    speed(criterion, "strict", SimulationOptions::new().strict(true)).unwrap();
    speed(criterion, "unchecked", SimulationOptions::new().kernel_checker(false)).unwrap();
    memory().unwrap();
}

fn main() {
    support::run(&[kernels]);
}
