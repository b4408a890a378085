//! Chapter 1: launches a kernel, and reads its result.

use tidegate::{Device, LaunchConfig};

fn main() -> tidegate::Result<()> {
    let device = Device::from_env()?;
    let module = device.load_kernels(tidegate::include_kernels!())?;
    let saxpy = module.get(kernels::saxpy)?;

    let stream = device.stream()?;
    let x = stream.upload(&[1.0, 2.0, 3.0])?;
    let mut y = stream.upload(&[0.5, 0.5, 0.5])?;

    let config = LaunchConfig::for_elements(y.len());
    stream.launch(&saxpy, config, (10.0, &x, &mut y))?;

    println!("{:?}", stream.download(&y)?);
    Ok(())
}
