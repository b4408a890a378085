//! Kernels that are stored as `KernelOf`, and launches that name their arguments.

use test_kernels::features::KERNELS;
use test_kernels::features::parameters::{saxpy, unlucky, unlucky_too};
use test_kernels::for_90::{self, slow_square};
use tidegate::{Device, DriverCall, KernelOf, Kernels, LaunchConfig, Result, Stream};
use tidegate_device::prelude::*;

use crate::allocations;
use crate::helpers::on_module;
use crate::support::{LONG, on_device};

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
    on_module(KERNELS, |module, stream| {
        let device = stream.device();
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
