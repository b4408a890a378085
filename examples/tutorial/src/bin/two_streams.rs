//! Chapter 3: uploads on one stream while another computes, with tracking and then without.

use tidegate::{Device, LaunchConfig, Result};

fn sum_batches(tracked: bool) -> Result<Vec<f32>> {
    let device = Device::simulated()?;
    let saxpy = device.load_kernels(tidegate::include_kernels!())?.get(kernels::saxpy)?;
    let (loader, compute) = (device.stream()?, device.stream()?);
    let config = LaunchConfig::for_elements(4);

    let mut total = compute.alloc_zeroed::<f32>(4)?;
    for value in [1.0, 10.0, 100.0] {
        let batch = loader.upload(&[value; 4])?;
        if tracked {
            compute.launch(&saxpy, config, (1.0, &batch, &mut total))?;
        } else {
            // SAFETY: this is wrong on purpose. The simulated device refuses the launch.
            let batch = unsafe { batch.untracked() };
            compute.launch(&saxpy, config, (1.0, &batch, &mut total))?;
        }
    }
    compute.download(&total)
}

fn main() -> Result<()> {
    println!("Tracked: {:?}\n", sum_batches(true)?);
    let error = sum_batches(false).expect_err("the race is reported");
    println!("Untracked:\n{error}");
    Ok(())
}
