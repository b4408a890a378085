//! Tensor cores and overlapping launches, in code for recent cards and in code for older ones.

use test_kernels::for_90::{count_in_static, products, slow_square, slow_step};
use test_kernels::{for_75, for_90};
use tidegate::{Device, In, Kernel, Kernels, LaunchConfig, Out, Result, Stream, bf16, f16};
use tidegate_device::Half;

use crate::helpers::on_module;
use crate::support::{on_device, on_gpu};

type Products<T> = Kernel<(usize, In<T>, In<T>, Out<f32>)>;

/// The numbers are small integers, so every order of adding gives the same.
fn check_products<T: Half>(stream: &Stream, kernel: Products<T>) -> Result<()> {
    let (warps, steps, mut random) = (6, 3, fastrand::Rng::with_seed(1));
    let [a, b, c] =
        [256 * steps, 128 * steps, 128].map(|len| Vec::from_iter((0..warps * len).map(|_| f32::from(random.i8(..)))));
    let upload = |numbers: &[f32]| stream.upload(&Vec::from_iter(numbers.iter().copied().map(T::narrow)));
    let mut sums = stream.upload(&c)?;
    stream.launch(&kernel, LaunchConfig::new(2, 96), (steps, &upload(&a)?, &upload(&b)?, &mut sums))?;
    for (i, found) in stream.download(&sums)?.into_iter().enumerate() {
        let (warp, row, column) = (i / 128, i / 8 % 16, i % 8);
        let term = |k: usize| a[k / 16 * 256 + row * 16 + k % 16] * b[k * 8 + column];
        assert_eq!(found, c[i] + (warp * steps * 16..(warp + 1) * steps * 16).map(term).sum::<f32>(), "element {i}");
    }
    Ok(())
}

#[test]
fn mma_multiplies_both_kinds_of_half_with_tensor_cores_and_without() {
    on_device(|device| {
        [for_75::KERNELS, for_90::KERNELS].into_iter().try_for_each(|kernels| {
            let (module, stream) = (device.load_kernels(kernels)?, device.stream()?);
            check_products(&stream, module.get(products::<f16>)?)?;
            check_products(&stream, module.get(products::<bf16>)?)
        })
    });
}

/// Runs a chain of overlapping launches, checks its result from another stream, and returns how many began early.
fn early_launches(device: &Device, kernels: Kernels, is_captured: bool) -> Result<usize> {
    const STEPS: usize = 16;
    let kernel = device.load_kernels(kernels)?.get(slow_step)?.overlapping();
    let (stream, other, factors) = (device.stream()?, device.stream()?, Vec::from_iter((3..).step_by(2).take(STEPS)));
    let (on_device, mut x, mut times) = (stream.upload(&factors)?, stream.alloc::<u32>(1)?, stream.alloc(STEPS)?);
    let mut chain = |stream: &Stream| {
        stream.upload_into(&[7], &mut x)?;
        (0..STEPS).try_for_each(|step| {
            stream.launch(&kernel, LaunchConfig::new(1, 1), (500_000, step, &on_device, &mut x, &mut times))
        })
    };
    if is_captured { stream.replay(&stream.capture(chain)?.0) } else { chain(&stream) }?;
    assert_eq!(other.download(&x)?, [factors.iter().fold(7u32, |x, &factor| x.wrapping_mul(factor) ^ 1)]);
    Ok(other.download(&times)?.windows(2).filter(|pair| pair[1][0] < pair[0][1]).count())
}

#[test]
fn overlapping_launches_keep_their_order_on_a_stream_and_in_a_graph() {
    on_device(|device| {
        [false, true].into_iter().try_for_each(|it| early_launches(&device, for_90::KERNELS, it).map(drop))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn launches_begin_early_only_if_their_code_can_wait() {
    on_gpu(|device| {
        let is_recent = device.info().compute_capability >= Some((9, 0));
        for is_captured in [false, true] {
            assert_eq!(early_launches(&device, for_90::KERNELS, is_captured)? > 0, is_recent);
            assert_eq!(early_launches(&device, for_75::KERNELS, is_captured)?, 0);
        }
        Ok(())
    });
}

#[test]
fn an_overlapping_launch_reads_early_what_the_one_ahead_wrote_last() {
    on_module(for_90::KERNELS, |module, stream| {
        let kernel = module.get(slow_square)?.overlapping();
        let (mut x, mut y, constant, mut aside) =
            (stream.alloc(1)?, stream.alloc(1)?, stream.upload(&[5])?, stream.alloc(1)?);
        // Between a write and its read there are no other kernels, or one or two that overlap.
        let mut chain = |stream: &Stream| {
            stream.upload_into(&[3], &mut x)?;
            (0..12).try_for_each(|step| {
                let (from, to) = if step % 2 == 0 { (&x, &mut y) } else { (&y, &mut x) };
                stream.launch(&kernel, LaunchConfig::new(1, 1), (300_000, from, to))?;
                (0..step % 3)
                    .try_for_each(|_| stream.launch(&kernel, LaunchConfig::new(1, 1), (0, &constant, &mut aside)))
            })
        };
        let expected = [(0..12).fold(3u32, |x, _| x.wrapping_mul(x).wrapping_add(1))];
        let graph = stream.capture(&mut chain)?.0;
        chain(&stream)?;
        assert_eq!(stream.download(&x)?, expected);
        stream.replay(&graph)?;
        stream.download(&x).map(|found| assert_eq!(found, expected))
    });
}

#[test]
fn an_overlapping_kernel_that_uses_a_static_follows_the_one_ahead() {
    on_module(for_90::KERNELS, |module, stream| {
        let kernel = module.get(count_in_static)?.overlapping();
        let mut counts = stream.alloc(8)?;
        (0..8).try_for_each(|step| stream.launch(&kernel, LaunchConfig::new(1, 1), (step, &mut counts)))?;
        stream.download(&counts).map(|counts| assert_eq!(counts, Vec::from_iter(0..8)))
    });
}
