//! Chapter 4: captures one step of a simulation as a graph, and replays it.

use tidegate::{Device, LaunchConfig};

const STEPS: u32 = 64;
const DT: f32 = 1.0 / STEPS as f32;

fn main() -> tidegate::Result<()> {
    let device = Device::from_env()?;
    let saxpy = device.load_kernels(tidegate::include_kernels!())?.get(kernels::saxpy)?;
    let (stream, config) = (device.stream()?, LaunchConfig::for_elements(2));

    // Two balls, thrown from the origin.
    let (mut x, vx) = (stream.alloc_zeroed(2)?, stream.upload(&[1.0, 2.0])?);
    let (mut y, mut vy) = (stream.alloc_zeroed(2)?, stream.upload(&[8.0, 16.0])?);
    let gravity = stream.upload(&[-10.0, -10.0])?;

    let (step, ()) = stream.capture(|stream| {
        stream.launch(&saxpy, config, (DT, &vx, &mut x))?;
        stream.launch(&saxpy, config, (DT, &gravity, &mut vy))?;
        stream.launch(&saxpy, config, (DT, &vy, &mut y))
    })?;
    println!("{}", step.to_graphviz());

    let before = device.driver_calls();
    for _ in 0..STEPS {
        stream.replay(&step)?;
    }
    let calls = device.driver_calls().since(&before).total();
    println!("{STEPS} steps took {calls} driver calls");
    println!("x = {:?}, y = {:?}", stream.download(&x)?, stream.download(&y)?);
    Ok(())
}
