//! Safe kernels that try to harm the host: by keeping shared memory, or by running out of stack. Those that do not compile are in
//! `tests/compile_fail`.

use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;

use tidegate::{In, Kernel, KernelBug, LaunchConfig, Module, Out, Result};
use tidegate_device::prelude::*;

use crate::launching::{plain, report_of, run};
use crate::support::{KIB, rerun_in_child};

thread_local! {
    static KEPT: std::cell::Cell<Option<&'static Cell<u32>>> = const { std::cell::Cell::new(None) };
}

/// Writes through the reference that the first block to run has kept, and gives what its own memory then holds.
#[kernel]
fn keep(is_dynamic: bool, out: &[Cell<u32>]) {
    let own = if is_dynamic { &tidegate_device::shared::dynamic()[0] } else { shared![u32] };
    own.set(5);
    match KEPT.get() {
        Some(kept) => kept.set(666),
        None => KEPT.set(Some(own)),
    }
    out[thread::block_idx_x() as usize].set(own.get());
}

#[test]
fn shared_memory_that_is_kept_past_its_block_is_reported_and_is_never_another_blocks() {
    // With so many blocks, one that follows another on the same real thread is sure to be among them.
    const BLOCKS: usize = 5000;
    for is_dynamic in [false, true] {
        let launch = |options| {
            run(options, |module, stream| {
                let (config, mut out) =
                    (LaunchConfig::new(BLOCKS as u32, 1).with_shared_memory(4), stream.alloc(BLOCKS)?);
                stream.launch(&module.get(keep)?, config, (is_dynamic, &mut out))?;
                stream.download(&out).map(|out| assert_eq!(out, [5; BLOCKS]))
            })
        };
        report_of(launch(plain()), KernelBug::OutOfBounds, "but not in this block's");
        launch(plain().kernel_checker(false)).unwrap();
    }
}

/// Each level takes over 256 bytes, and does what `how` picks.
#[inline(never)]
fn descend(depth: u32, how: u32, out: &[Cell<u32>]) -> u32 {
    let mine = black_box([depth; 64]);
    let boxed = (how == 1).then(|| black_box(vec![depth; 500]));
    match how {
        2 => out[thread::index_in_block()].set(depth),
        3 => thread::sync_threads(),
        _ => {}
    }
    let below = if depth == 0 { 0 } else { descend(depth - 1, how, out) };
    below + black_box(mine)[7] % 2 + u32::from(boxed.is_some())
}

#[kernel]
fn recurse(depth_and_how: &[u32], out: &[Cell<u32>]) {
    out[thread::index_in_block()].set(descend(depth_and_how[0], depth_and_how[1], out));
}

#[kernel(stack = 400 * KIB)]
fn recurse_with_more(depth_and_how: &[u32], out: &[Cell<u32>]) {
    out[thread::index_in_block()].set(descend(depth_and_how[0], depth_and_how[1], out));
}

#[kernel]
fn large_array(waits: &[u32], out: &[Cell<u32>]) {
    let mut all = [0u32; 150 * KIB];
    if waits[0] == 1 {
        thread::sync_threads();
    }
    out[thread::index_in_block()].set(black_box(&mut all)[7]);
}

type Bind = fn(&Module) -> Result<Kernel<(In<u32>, Out<u32>)>>;

fn launch(bind: Bind, arguments: &[u32]) -> Result<()> {
    run(plain(), |module, stream| {
        stream.launch(&bind(module)?, LaunchConfig::new(1, 3), (&stream.upload(arguments)?, &mut stream.alloc(3)?))
    })
}

#[test]
fn a_stack_overflow_is_reported_whatever_the_thread_does_and_later_launches_run() {
    let overflows =
        |bind, arguments: &[u32]| _ = report_of(launch(bind, arguments), KernelBug::StackOverflow, "stack = BYTES");
    for how in 0..4 {
        launch(|module| module.get(recurse), &[100, how]).unwrap();
        overflows(|module| module.get(recurse), &[2500, how]);
        launch(|module| module.get(recurse_with_more), &[2500, how]).unwrap();
    }
    // Elsewhere, one that is left inside the allocator can hang the process.
    for how in (0..4).filter(|&how| how != 1 || cfg!(all(target_os = "linux", target_arch = "x86_64"))) {
        overflows(|module| module.get(recurse), &[u32::MAX, how]);
        overflows(|module| module.get(recurse_with_more), &[u32::MAX, how]);
    }
    (0..2).for_each(|waits| overflows(|module| module.get(large_array), &[waits]));
}

#[test]
fn an_overflow_of_the_hosts_own_stack_still_ends_the_process_as_rust_does() {
    if let Some(output) = rerun_in_child() {
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{output:?}");
        return assert!(String::from_utf8_lossy(&output.stderr).contains("has overflowed its stack"), "{output:?}");
    }
    launch(|module| module.get(recurse), &[100, 0]).unwrap();
    descend(u32::MAX, 0, &[]);
}

/// Panics, with a list whose drop recurses and a guard that uses shared memory.
#[kernel]
fn panic_with_destructors(len: &[u32], out: &[Cell<u32>]) {
    struct List(#[expect(dead_code, reason = "it is only dropped")] Option<Box<List>>);
    struct Guard;
    impl Drop for Guard {
        fn drop(&mut self) {
            shared![u32; 3][thread::index_in_block()].set(1);
        }
    }
    let (_guard, _list) = (Guard, (0..len[0]).fold(None, |rest, _| Some(Box::new(List(rest)))));
    thread::sync_threads();
    out[3 + thread::index_in_block()].set(1);
}

#[test]
fn a_bug_is_still_reported_when_destructors_overflow_the_stack_or_use_shared_memory() {
    let outcome = launch(|module| module.get(panic_with_destructors), &[300_000]);
    report_of(outcome, KernelBug::OutOfBounds, "index out of bounds");
    assert!(!std::thread::panicking());
}
