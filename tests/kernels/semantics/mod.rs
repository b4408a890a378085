//! Rust means in a kernel what it means on the host.

mod inputs;
mod layouts;
mod stack;

use test_kernels::semantics::operation::{Kind, Operation, Value};
use test_kernels::semantics::{KERNELS, atomics, data, numbers};
use tidegate::{Device, In, Kernel, KernelBug, LaunchConfig, Module, Out, Result, bf16, f16};

use crate::helpers::on_module;
use crate::support::{on_device_in_child, on_gpu};

type Group = Kernel<(u32, In<[u128; 2]>, Out<u128>)>;

fn evaluate(device: &Device, kernel: &Group, number: usize, pairs: &[[u128; 2]]) -> Result<Vec<u128>> {
    let (stream, config) = (device.stream()?, LaunchConfig::new(pairs.len().div_ceil(64) as u32, 64));
    let mut out = stream.alloc(pairs.len())?;
    stream.launch(kernel, config, (number as u32, &stream.upload(pairs)?, &mut out))?;
    stream.download(&out)
}

fn as_float(kind: Kind, bits: u128) -> Option<f64> {
    Some(match kind {
        Kind::F32 => f32::unpack(bits).into(),
        Kind::F64 => f64::unpack(bits),
        Kind::F16 => f16::unpack(bits).into(),
        Kind::Bf16 => bf16::unpack(bits).into(),
        _ => return None,
    })
}

/// Says where `found` is not what the host gives, if anywhere. A NaN's bits may differ.
fn difference(operation: &Operation, pairs: &[[u128; 2]], found: &[u128]) -> Option<String> {
    let Operation { name, kinds: [left, right, out], tolerance, on_host } = *operation;
    let is_nan = |kind, bits| as_float(kind, bits).is_some_and(f64::is_nan);
    let looks_at_bits = ["is_sign_negative", "total_cmp"].iter().any(|method| name.contains(method));
    let mut wrong = pairs.iter().zip(found).map(|(&[a, b], &found)| (a, b, on_host(a, b), found)).filter(
        |&(a, b, expected, found)| {
            let is_of_nan =
                is_nan(out, expected) && is_nan(out, found) || looks_at_bits && (is_nan(left, a) || is_nan(right, b));
            expected.abs_diff(found) > tolerance && !is_of_nan
        },
    );
    let show = |kind, bits| as_float(kind, bits).map_or_else(|| format!("{bits:#x}"), |float| format!("{float:e}"));
    let (a, b, expected, found) = wrong.next()?;
    let [a, b, expected, found] =
        [(left, a), (right, b), (out, expected), (out, found)].map(|(kind, bits)| show(kind, bits));
    Some(format!("{name}: for a = {a} and b = {b}, {found} is not {expected}; and {} more", wrong.count()))
}

macro_rules! groups {
    ($($module:ident: $($name:ident)*;)*) => {
        const GROUPS: &[(&[Operation], fn(&Module) -> Result<Group>)] =
            &[$($(($module::$name::ALL, |module| module.get($module::$name::$name)),)*)*];
    };
}

groups! {
    numbers: of_i8 of_u8 of_i16 of_u16 of_i32 of_u32 of_i64 of_u64 of_i128 of_u128 of_f32 of_f64 halves;
    data: data indirect heap;
    atomics: of_core;
}

/// It has a process to itself because it makes every thread's stack larger, for good.
#[test]
fn every_operation_gives_what_it_does_on_the_host() {
    on_device_in_child(|device| {
        let (module, mut differences) = (device.load_kernels(KERNELS)?, Vec::new());
        for (operations, bind) in GROUPS {
            let kernel = bind(&module)?;
            for (number, operation) in operations.iter().enumerate() {
                let pairs = inputs::pairs(operation);
                let found = evaluate(&device, &kernel, number, &pairs)
                    .unwrap_or_else(|error| panic!("{}: {error}", operation.name));
                differences.extend(difference(operation, &pairs, &found));
            }
        }
        println!("{} operations", GROUPS.iter().map(|(operations, _)| operations.len()).sum::<usize>());
        assert!(differences.is_empty(), "{}", differences.join("\n"));
        Ok(())
    });
}

#[test]
fn the_comparison_sees_a_result_that_is_one_bit_off() {
    let (operation, pairs) = (&numbers::of_f32::ALL[12], [[1e10f32.pack(), 3f32.pack()]]);
    let exact = (operation.on_host)(pairs[0][0], pairs[0][1]);
    assert!(difference(operation, &pairs, &[exact]).is_none() && difference(operation, &pairs, &[exact + 1]).is_some());
}

/// A panic ends a GPU's context, so each has a test of its own.
macro_rules! panics {
    ($($name:ident)*) => {
        const PANICS: &[&str] = &[$(stringify!($name)),*];
        $(#[test]
        fn $name() {
            on_device_in_child(|device| check_panic(&device, stringify!($name)));
        })*
    };
}

panics! {
    a_deliberate_strict_overflow_panics
    a_deliberate_division_that_overflows_panics
    a_deliberate_remainder_by_zero_panics
    a_deliberate_index_out_of_bounds_panics
    a_deliberate_backward_range_panics
    a_deliberate_unwrap_of_an_error_panics
    a_deliberate_backward_clamp_panics
    a_deliberate_overflow_of_capacity_panics
}

fn check_panic(device: &Device, test: &str) -> Result<()> {
    assert_eq!(PANICS.len(), data::panics::ALL.len());
    let (number, kernel) =
        (PANICS.iter().position(|it| *it == test).unwrap(), device.load_kernels(KERNELS)?.get(data::panics::panics)?);
    let error = evaluate(device, &kernel, number, &[[i32::MIN.pack(), (-1).pack()], [7, 0]]).unwrap_err();
    let report = error.kernel_report().unwrap_or_else(|| panic!("{error}"));
    assert!(matches!(report.bug, KernelBug::Panic | KernelBug::OutOfBounds) && report.kernel == "panics", "{report}");
    assert!(report.threads[0].at.is_some(), "{report}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cores_updates_have_the_orderings_that_they_are_given() {
    on_gpu(|device| {
        let (kernel, stream) = (device.load_kernels(KERNELS)?.get(atomics::count_under_lock)?, device.stream()?);
        let mut count = stream.alloc_zeroed(1)?;
        stream.launch(&kernel, LaunchConfig::new(2000, 1), (&mut count,))?;
        stream.download(&count).map(|count| assert_eq!(count, [2000]))
    });
}

#[test]
fn names_that_ptx_cannot_have_are_bound() {
    use test_kernels::semantics::layouts::schrödinger::{free, évolue};
    on_module(KERNELS, |module, stream| {
        let mut x = stream.upload(&[1.0])?;
        stream.launch(&module.get(évolue)?, LaunchConfig::new(1, 1), (&mut x,))?;
        stream.launch(&module.get(free)?, LaunchConfig::new(1, 1), (&mut x,))?;
        stream.download(&x).map(|x| assert_eq!(x, [4.0]))
    });
}
