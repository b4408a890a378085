//! Unusual kernels: correct ones that must not be reported, and wrong ones that must not slip by or harm the host.

use std::panic;

use tidegate::{KernelBug, LaunchConfig};
use tidegate_device::prelude::*;
use tidegate_device::{misc, mma};

use crate::launching::{launch_on_zeros, passes, plain, report_of, strict};
use crate::support::{rerun_in_child, with_deadline};

#[kernel]
fn warp_waits_for_warp(out: &[Cell<u32>]) {
    if thread::index_in_block() < 32 {
        while !Lanes::ALL.any(out[0].atomic().load(Ordering::Acquire) == 1) {}
        while Lanes::ALL.any(misc::global_timer() < 1_000_000) {}
    } else {
        Lanes::ALL.sync();
        out[0].atomic().store(1, Ordering::Release);
    }
}

#[kernel]
fn semaphore(out: &[Cell<u32>]) {
    let count = out[0].atomic();
    if thread::index_in_block() == 0 {
        count.fetch_add(1, Ordering::Release);
    } else {
        while count.fetch_sub(1, Ordering::Acquire) as i32 <= 0 {
            count.fetch_add(1, Ordering::Relaxed);
        }
    }
}

#[test]
fn threads_that_wait_for_one_another_in_any_way_get_on() {
    with_deadline(|| {
        for options in (0..10).map(|seed| plain().seed(seed)) {
            assert_eq!(launch_on_zeros!(warp_waits_for_warp, 1, 64, options.clone())?[0], 1);
            assert_eq!(launch_on_zeros!(semaphore, 1, 2, options)?[0], 0);
        }
        Ok(())
    });
}

#[kernel]
fn long_shuffle(x: &[u32], out: PerThread<u32>) {
    assert!(x.as_wide().is_empty());
    out.for_each(|(i, out)| *out = Lanes::ALL.shuffle_xor(i as u32, 1));
}

#[test]
fn writing_its_own_elements_is_progress_and_an_empty_slice_is_aligned() {
    passes(plain().step_limit(1000), |module, stream| {
        let mut out = stream.alloc(32 * 1000)?;
        stream.launch(&module.get(long_shuffle)?, LaunchConfig::new(1, 32), (&stream.alloc(0)?, &mut out))?;
        stream.verify_sequence(&out.view(..2)?, 1, u32::MAX)?.wait().map(|wrong| assert_eq!(wrong, None))
    });
}

#[kernel]
fn fourth_thread_writes(out: &[Cell<u32>]) {
    static THREADS: Atomic<u32> = Atomic::new(0);
    if THREADS.fetch_add(1, Ordering::AcqRel) == 3 {
        out[0].set(42);
    }
}

#[test]
fn a_strict_launch_that_differs_from_run_to_run_keeps_its_first_result() {
    passes(strict(), |module, stream| {
        let mut out = stream.alloc(1)?;
        stream.launch(&module.get(fourth_thread_writes)?, LaunchConfig::new(1, 4), (&mut out,))?;
        stream.download(&out).map(|out| assert_eq!(out, [42]))
    });
}

#[kernel]
fn swap_in_shared(out: &[Cell<u32>]) {
    let word = shared![u32];
    word.set(0);
    word.atomic().swap(1, Ordering::AcqRel);
    out[0].set(1);
    word.atomic().swap(2, Ordering::AcqRel);
}

#[kernel]
fn race_after_nothing(_: &[Cell<u32>]) {
    _ = (shared![u32; 4], shared![u32; 0]);
    shared![u32].set(1);
}

#[kernel]
fn catch(_: &[Cell<u32>]) {
    _ = panic::catch_unwind(|| panic!());
}

#[test]
fn nothing_that_a_kernel_does_turns_the_checks_off() {
    report_of(launch_on_zeros!(swap_in_shared, 2, 1, plain()), KernelBug::Race, "`out`");
    report_of(launch_on_zeros!(race_after_nothing, 1, 2, plain()), KernelBug::Race, "shared");
    report_of(launch_on_zeros!(catch, 1, 2, plain()), KernelBug::Panic, "it was caught");
}

#[kernel]
fn wait_when_dropped(_: &[Cell<u32>]) {
    struct Waits;
    impl Drop for Waits {
        fn drop(&mut self) {
            thread::sync_threads();
        }
    }
    let _waits = (thread::index_in_block() == 0).then(|| Waits);
    thread::sync_threads();
    assert_ne!(thread::index_in_block(), 1);
}

#[test]
fn a_panic_unwinds_the_other_threads_safely_under_the_users_own_hook() {
    if let Some(output) = rerun_in_child() {
        return assert!(output.status.success(), "{output:?}");
    }
    launch_on_zeros!(semaphore, 1, 2, plain()).unwrap();
    panic::set_hook(Box::new(|_| ()));
    for seed in 0..8 {
        let outcome = launch_on_zeros!(wait_when_dropped, 1, 2, plain().seed(seed));
        report_of(outcome, KernelBug::Panic, "thread 1 of block 0");
    }
}

#[kernel(instances(<16>, <32>))]
fn multiply<const LANES: usize>(out: &[Cell<u32>]) {
    if thread::global_index() < LANES {
        let sums = mma([bf16::ONE; 8], [bf16::ONE; 4], [1.0; 4]);
        out[0].atomic().fetch_add(sums.iter().sum::<f32>() as u32, Ordering::Relaxed);
    }
}

#[test]
fn an_mma_needs_a_whole_warp() {
    assert_eq!(launch_on_zeros!(multiply::<32>, 1, 40, strict()).unwrap()[0], 128 * 17);
    report_of(launch_on_zeros!(multiply::<32>, 1, 31, strict()), KernelBug::WrongMask, "which this warp lacks");
    report_of(launch_on_zeros!(multiply::<16>, 1, 32, strict()), KernelBug::WrongMask, "an `mma`");
}
