use tidegate::{Device, LaunchConfig};

fn main() -> tidegate::Result<()> {
    let device = Device::from_env()?;
    let saxpy = device.load_kernels(tidegate::include_kernels!())?.get(kernels::saxpy)?;

    let stream = device.stream()?;
    let (x, mut y) = (stream.upload(&[1.0, 2.0, 3.0])?, stream.upload(&[0.5; 3])?);
    stream.launch(&saxpy, LaunchConfig::for_elements(y.len()), (10.0, &x, &mut y))?;

    let y = stream.download(&y)?;
    assert_eq!(y, [10.5, 20.5, 30.5]);
    println!("{y:?} on {device}");
    Ok(())
}
