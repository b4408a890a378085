//! Chapter 5: checks and times a kernel, on whichever device the build and `TIDEGATE_DEVICE` choose.

use tidegate::{Device, LaunchConfig};

const LEN: usize = 10_000;

fn main() -> tidegate::Result<()> {
    let device = Device::from_env()?;
    println!("running on {device}");
    let dot = device.load_kernels(tidegate::include_kernels!())?.get(kernels::dot)?;

    let numbers = Vec::from_iter((0..LEN).map(|i| (i as f32).sin()));
    let expected: f64 = numbers.iter().map(|&x| f64::from(x * x)).sum();

    let stream = device.stream()?;
    let (x, mut total) = (stream.upload(&numbers)?, stream.alloc_zeroed(1)?);
    let arguments = kernels::dot::Args { x: &x, y: &x, total: &mut total };
    let start = stream.record_timed_event()?;
    stream.launch(&dot, LaunchConfig::for_elements(LEN), arguments)?;
    let end = stream.record_timed_event()?;
    end.synchronize()?;

    // The warps add to `total` in any order, so its last bits can differ between runs.
    let total = f64::from(stream.download(&total)?[0]);
    assert!((total - expected).abs() < 1e-4 * expected);
    println!("the dot product is {total:.0}, as on the host");
    println!("the kernel took {:.1?}", end.elapsed_since(&start)?);
    Ok(())
}
