//! A thread has the stack that it needs, or is told that it has not. Each test has a process to itself, since a larger stack stays.

use test_kernels::semantics::{KERNELS, stack};
use tidegate::{Device, Kernel, KernelBug, LaunchConfig, Out, Result};

use crate::support::on_device_in_child;

fn check(device: &Device, kernel: Kernel<(u32, Out<u64>)>, plain: fn(u32, u64) -> u64, n: u32) -> Result<()> {
    let stream = device.stream()?;
    let mut out = stream.alloc(128)?;
    stream.launch(&kernel, LaunchConfig::new(2, 64), (n, &mut out))?;
    assert!(stream.download(&out)?.into_iter().eq((0..128).map(|seed| plain(n, seed))), "{}({n})", kernel.name());
    Ok(())
}

macro_rules! works {
    ($($test:ident: $name:ident $sizes:expr;)*) => {$(
        #[test]
        fn $test() {
            on_device_in_child(|device| {
                let module = device.load_kernels(KERNELS)?;
                $sizes.into_iter().try_for_each(|n| check(&device, module.get(stack::$name)?, stack::plain::$name, n))
            });
        }
    )*};
}

works! {
    recursion_works: recursion [3, 8, 12, 16];
    deeper_recursion_works_if_the_kernel_asks: deep_recursion [100];
    recursion_through_a_pointer_works: recursion_through_pointer [50];
    a_large_local_array_works: large_local [5];
    a_large_frame_behind_a_pointer_works: large_frame_through_pointer [0, 1];
    an_unstable_sort_works: sort_unstable [16, 32, 128, 1280];
    a_stable_sort_works: sort_stable [16, 128, 1280];
    a_sort_by_a_closure_works: sort_by_float [128, 1280];
    selection_works: select_nth [128, 1280];
    nested_formatting_works: nested_formatting [7];
}

macro_rules! fails {
    ($($test:ident: $name:ident($n:expr) => $bug:ident;)*) => {$(
        #[test]
        fn $test() {
            on_device_in_child(|device| {
                let kernel = device.load_kernels(KERNELS)?.get(stack::$name)?;
                let error = check(&device, kernel, stack::plain::$name, $n).unwrap_err();
                let report = error.kernel_report().unwrap_or_else(|| panic!("{error}"));
                assert_eq!((report.bug, &*report.kernel, report.threads.len()), (KernelBug::$bug, stringify!($name), 1), "{report}");
                Ok(())
            });
        }
    )*};
}

fails! {
    a_deliberate_overflow_is_named: recursion(100_000) => StackOverflow;
    a_deliberate_overflow_of_a_larger_stack_is_named: deep_recursion(100_000) => StackOverflow;
    a_deliberate_overflow_through_a_pointer_is_named: recursion_through_pointer(1_000_000) => StackOverflow;
    a_deliberate_panic_behind_a_pointer_names_its_kernel: panic_through_pointer(0) => Panic;
}
