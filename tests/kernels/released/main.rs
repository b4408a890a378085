//! A program and its kernels as users of 0.1.0 wrote them. It must go on working, so never update it to a newer API.
//!
//! `kernels/` is the kernel crate, and `build-ptx.sh` compiles it to `kernels.ptx`. This program also
//! depends on that crate, so that the simulated device runs the very same function.

use released_kernels::Line;
use tidegate::{Device, In, Kernel, LaunchConfig, Out, Readable, Result, Stream, Writable};
use tidegate_device::arch;

const LEN: usize = 100_000;

/// The kernel is private, because it is sound only in a launch along x.
struct ApplyLine(Kernel<(In<f32>, Out<f32>, Line)>);

impl ApplyLine {
    fn load(device: &Device) -> Result<Self> {
        let module = device.load_module(include_str!("kernels.ptx"))?;
        // SAFETY: the entry takes `x, x_len, y, y_len, line`, stays within both lengths and writes only `y`.
        let kernel = unsafe { module.kernel::<(In<f32>, Out<f32>, Line)>("apply_line") }?;
        Ok(Self(kernel.with_simulated_body(|config, (x, y, line)| {
            // SAFETY: the pointers and lengths are those of slices.
            let thread = || unsafe { released_kernels::apply_line(x.as_ptr(), x.len(), y.as_mut_ptr(), y.len(), line) };
            arch::simulate(config.grid(), config.block(), thread);
        })))
    }

    fn launch(&self, stream: &Stream, x: &impl Readable<f32>, y: &mut impl Writable<f32>, line: Line) -> Result<()> {
        stream.launch(&self.0, LaunchConfig::for_elements(x.len()), (x, y, line))
    }
}

fn main() -> Result<()> {
    let device = Device::from_env()?;
    println!("on {device}");
    let apply_line = ApplyLine::load(&device)?;
    let (upload, compute) = (device.stream()?, device.stream()?);

    let numbers: Vec<f32> = (0..LEN).map(|number| number as f32).collect();
    let (x, mut y) = (upload.upload(&numbers)?, compute.alloc(LEN)?);
    // `&x` is a read, so the launch waits for the upload.
    apply_line.launch(&compute, &x, &mut y, Line { slope: 2.0, intercept: 1.0 })?;

    let odd_numbers = compute.download(&y)?;
    assert!(odd_numbers.iter().zip(numbers).all(|(&y, x)| y == 2.0 * x + 1.0));
    println!("2x + 1 is right for {LEN} numbers: {:?} and so on", &odd_numbers[..4]);
    Ok(())
}

#[test]
fn a_kernel_written_for_the_first_release_still_runs() {
    crate::support::on_device(|_| main());
}
