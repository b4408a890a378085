//! Kernels that are stored as `KernelOf`, and launches that name their arguments.

use test_kernels::features::parameters::{Pair, echo, saxpy, scale_reversed, sum_pages, unlucky, unlucky_too};
use test_kernels::for_90::{self, slow_square};
use tidegate::{Device, DriverCall, KernelOf, Kernels, LaunchConfig, PageSet, Result, Stream};
use tidegate_device::prelude::*;

use crate::allocations;
use crate::parameters::open;
use crate::support::{LONG, on_device};

#[test]
fn every_kind_of_argument_arrives_by_its_name_in_any_order() {
    on_device(|device| {
        let (module, stream) = open(&device)?;
        let kernel: KernelOf<echo> = module.get(echo)?;
        let (mut out, mut count) = (stream.alloc(11)?, stream.alloc(1)?);
        let arguments = echo::Args {
            count: &mut count,
            out: &mut out,
            seen: &stream.upload(&[0, 10])?,
            alias: &stream.upload(&[0, 9, 0])?,
            one: &stream.upload(&[8])?,
            array: [0, 0, 7],
            huge: 6 << 64,
            short: -5,
            parameter_3: Pair(3, 4.5),
            parameter_2: (),
            flag: true,
            byte: 1,
        };
        stream.launch(&kernel, LaunchConfig::new(1, 1), arguments)?;
        assert_eq!(stream.download(&out)?, [1, 1, 3, 4, -5i64 as u64, 6, 7, 8, 3, 9, 10]);

        let kernel: KernelOf<sum_pages> = module.get(sum_pages)?;
        let cache = stream.upload(&[1.0, 2.0, 0.0])?;
        let (mut set, table, mut sum) = (PageSet::new(&stream, &cache, 1)?, stream.upload(&[0, 1])?, stream.alloc(1)?);
        stream.update_pages(&mut set, cache.into_chunks(1)?, &[])?;
        stream.launch(&kernel, LaunchConfig::new(1, 1), sum_pages::Args { to: 2, table: &table, cache: &mut set })?;
        stream.gather_from_set(&set, &[2], &mut sum)?;
        stream.download(&sum).map(|sum| assert_eq!(sum, [3.0]))
    });
}

#[test]
fn each_instance_of_a_generic_kernel_is_stored_and_launched_by_name() {
    struct Scalers {
        first: KernelOf<scale_reversed>,
        second: KernelOf<scale_reversed<u64, 32>>,
    }
    on_device(|device| {
        let (module, stream) = open(&device)?;
        let scalers =
            Scalers { first: module.get(scale_reversed::<f32, 64>)?, second: module.get(scale_reversed::<u64, 32>)? };
        let (mut x, mut y) = (stream.upload(&[3.0; 64])?, stream.upload(&[3; 32])?);
        stream.launch(
            &scalers.first,
            LaunchConfig::new(1, 64),
            scale_reversed::Args { factor: 0.5, numbers: &mut x },
        )?;
        stream.launch(
            &scalers.second,
            LaunchConfig::new(1, 32),
            scale_reversed::Args { factor: 2, numbers: &mut y },
        )?;
        assert_eq!((stream.download(&x)?, stream.download(&y)?), (vec![1.5; 64], vec![6; 32]));
        Ok(())
    });
}

#[test]
fn named_arguments_are_tracked_in_overlapping_launches_on_a_stream_and_in_a_graph() {
    on_device(|device| {
        let kernel: KernelOf<slow_square> = device.load_kernels(for_90::KERNELS)?.get(slow_square)?.overlapping();
        let (stream, other, config) = (device.stream()?, device.stream()?, LaunchConfig::new(1, 1));
        let (mut x, mut y) = (stream.upload(&[2])?, stream.alloc(1)?);
        let mut there_and_back = |stream: &Stream| {
            stream.launch(&kernel, config, slow_square::Args { nanos: 1000, from: &x, to: &mut y })?;
            stream.launch(&kernel, config, slow_square::Args { to: &mut x, from: &y, nanos: 1000 })
        };
        let graph = stream.capture(&mut there_and_back)?.0;
        let stall = stream.stall(LONG)?;
        there_and_back(&stream)?;
        other.replay(&graph)?;
        assert!(!other.query()?);
        stall.release();
        assert_eq!(stream.download(&x)?, [(0..4).fold(2u32, |x, _| x * x + 1)]);
        Ok(())
    });
}

/// The simulated device copies what it is to run later, so there a launch allocates however its arguments are given.
#[test]
fn a_named_launch_makes_one_driver_call_and_no_heap_allocation_that_a_tuple_does_not() {
    on_device(|device| {
        let (module, stream) = open(&device)?;
        let (kernel, config) = (module.get(saxpy)?, LaunchConfig::new(1, 1));
        let (x, mut y) = (stream.upload(&[1.0])?, stream.alloc_zeroed(1)?);
        let mut cost = |is_named: bool| -> Result<usize> {
            stream.synchronize()?;
            let (_stall, before) = (stream.stall(LONG)?, device.driver_calls());
            let allocations = allocations::in_warm_rounds(|| match is_named {
                true => stream.launch(&kernel, config, saxpy::Args { a: 1.0, x: &x, y: &mut y }),
                false => stream.launch(&kernel, config, (1.0, &x, &mut y)),
            })?;
            let calls = device.driver_calls().since(&before);
            assert_eq!((calls.total(), calls.of(DriverCall::Launch)), (101, 101));
            Ok(allocations)
        };
        let [_, by_position, by_name] = [cost(false)?, cost(false)?, cost(true)?];
        assert_eq!(by_name, if device.id().is_simulated() { by_position } else { 0 });
        Ok(())
    });
}

#[test]
fn another_kernels_names_serve_only_if_they_are_the_same_in_the_same_order() -> Result<()> {
    #[kernel]
    fn minus(left: u32, right: u32, out: &Cell<u32>) {
        out.set(left - right);
    }
    #[kernel]
    fn from(right: u32, left: u32, out: &Cell<u32>) {
        out.set(left - right);
    }

    let (device, config) = (Device::simulated()?, LaunchConfig::new(1, 1));
    let (module, stream) = (device.load_kernels(Kernels::SIMULATED_ONLY)?, device.stream()?);
    let (x, mut out) = (stream.upload(&[1])?, stream.alloc(1)?);
    let refusal = stream.launch(&module.get(minus)?, config, from::Args { left: 3, right: 1, out: &mut out });
    assert_eq!(
        refusal.unwrap_err().to_string(),
        "`minus` takes `left, right, out`, and was given another kernel's `Args`, of `right, left, out`"
    );

    stream.launch(&module.get(unlucky_too)?, config, unlucky::Args { x: &x, out: &mut out })?;
    assert_eq!(stream.download(&out)?, [4]);
    Ok(())
}
