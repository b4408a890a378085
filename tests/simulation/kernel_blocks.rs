//! Blocks that are resident together: how many, what they meet, and what each keeps to itself.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;

use test_kernels::corpus::THREADS;
use test_kernels::corpus::blocks::{AGGREGATE, PREFIX, grid_barrier, look_back};
use test_kernels::features::threads::relay;
use tidegate::{KernelBug, LaunchConfig};
use tidegate_device::__private::Launch;
use tidegate_device::prelude::*;
use tidegate_device::{address_space, misc, shared};

use crate::launching::{launch_on_zeros, passes, plain, report_of, run, strict};
use crate::support::with_deadline;

#[test]
fn blocks_can_wait_for_as_many_as_are_resident_and_more_is_a_deadlock() {
    let meet = |multiprocessors, blocks: u32, threads: u32| {
        run(plain().multiprocessors(multiprocessors).step_limit(20_000), |module, stream| {
            assert_eq!(stream.device().info().multiprocessors, multiprocessors);
            let (x, mut out) = (stream.upload(&vec![1; (blocks * threads) as usize])?, stream.alloc_zeroed(3)?);
            stream.launch(&module.get(grid_barrier::<true>)?, LaunchConfig::new(blocks, threads), (&x, &mut out))?;
            stream.download(&out).map(|out| assert_eq!(out, [blocks; 3]))
        })
    };
    for (multiprocessors, blocks, threads) in [(1, 32, 1), (1, 8, 256), (1, 2, 1024), (1, 21, 65), (5, 40, 256)] {
        meet(multiprocessors, blocks, threads).unwrap();
        let words = format!("deadlock: {blocks} blocks are resident, and 1 more cannot begin");
        report_of(meet(multiprocessors, blocks + 1, threads), KernelBug::NoProgress, &words);
    }
}

/// Counts how often a block finds that the one before has not begun, has only its own sum, or has finished.
#[kernel]
fn watch_the_one_before(states: &[Atomic<u32>], seen: &[Atomic<u32>]) {
    let block = thread::block_idx_x() as usize;
    if thread::index_in_block() == 0 {
        states[block].store(AGGREGATE, Ordering::Release);
        let before = states[block.saturating_sub(1)].load(Ordering::Acquire);
        seen[(before / AGGREGATE) as usize].fetch_add(1, Ordering::Relaxed);
        states[block].store(PREFIX, Ordering::Release);
    }
}

#[test]
fn a_long_look_back_meets_unfinished_tiles_and_is_right() {
    const BLOCKS: usize = 3000;
    passes(strict(), |module, stream| {
        let (config, mut seen) = (LaunchConfig::new(BLOCKS as u32, THREADS as u32), stream.alloc_zeroed(3)?);
        stream.launch(&module.get(watch_the_one_before)?, config, (&mut stream.alloc_zeroed(BLOCKS)?, &mut seen))?;
        let seen = stream.download(&seen)?;
        assert!(seen.iter().all(|&times| times > 100), "{seen:?}");

        let (x, mut out) = (stream.upload(&vec![1; BLOCKS * THREADS])?, stream.alloc_zeroed(BLOCKS)?);
        stream.launch(&module.get(look_back::<false>)?, config, (&x, &mut out))?;
        assert!(stream.download(&out)?.into_iter().eq((1..=BLOCKS).map(|blocks| PREFIX | (blocks * THREADS) as u32)));
        Ok(())
    });
}

#[test]
fn a_long_chain_of_blocks_outlasts_no_timeout_and_raises_no_alarm() {
    const BLOCKS: u32 = 20_000;
    passes(plain(), |module, stream| {
        let mut out = stream.alloc_zeroed(2 * BLOCKS as usize)?;
        stream.launch(&module.get(relay)?, LaunchConfig::new(BLOCKS, 2), (&mut out, false))?;
        stream.download(&out).map(|out| assert!(out.into_iter().step_by(2).eq(1..=BLOCKS)))
    });
}

#[address_space(shared)]
static IN_STATIC: Atomic<u32> = Atomic::new(0);

/// Hands a value from thread 0 to thread 1 in each form of shared memory, by a flag in the block's scope.
#[kernel]
unsafe fn hand_over(flags: &[Atomic<u32>], out: &[Cell<[u32; 3]>]) {
    let (block, fixed, dynamic) = (thread::block_idx_x(), shared![u32], &shared::dynamic::<u32>()[0]);
    let flag = flags[block as usize].scoped::<tidegate_device::atomic::BlockScope>();
    // SAFETY: it is written before it is read, and not kept.
    let in_static = unsafe { &IN_STATIC };
    if thread::index_in_block() == 0 {
        fixed.set(block);
        dynamic.set(block);
        in_static.store(block, Ordering::Relaxed);
        flag.store(1, Ordering::Release);
    } else {
        while flag.load(Ordering::Acquire) == 0 {}
        out[block as usize].set([fixed.get(), dynamic.get(), in_static.load(Ordering::Relaxed)]);
    }
}

#[test]
fn each_resident_block_has_its_own_shared_memory_and_its_own_order() {
    passes(strict(), |module, stream| {
        // SAFETY: it has no contract.
        let (kernel, mut out) = (unsafe { module.get_unchecked(hand_over) }?, stream.alloc(500)?);
        let config = LaunchConfig::new(500, 2).with_shared_memory(4);
        stream.launch(&kernel, config, (&mut stream.alloc_zeroed(500)?, &mut out))?;
        stream.download(&out).map(|out| assert!(out.into_iter().eq((0..500).map(|block| [block; 3]))))
    });
}

/// Lane 0 combines its number with that of lane 1, which is outside the mask.
#[kernel]
fn use_absent_lane(how: usize, out: &Cell<u32>) {
    let lanes = Lanes::from_mask(1);
    let _unused = lanes.shuffle(7, 2);
    let (bits, float) = (lanes.shuffle(7u32, 1), lanes.shuffle(7.0f32, 1));
    let uses = [7, bits.min(7), (bits as i32).max(7) as u32, float.min(7.0) as u32, float.max(7.0) as u32];
    out.set(uses[how]);
}

#[test]
fn any_use_of_an_absent_lane_is_reported_when_strict_at_the_shuffle_that_read_it() {
    let launch = |options, how| {
        run(options, |module, stream| {
            stream.launch(&module.get(use_absent_lane)?, LaunchConfig::new(1, 1), (how, &mut stream.alloc_zeroed(1)?))
        })
    };
    launch(strict(), 0).unwrap();
    for how in 1..5 {
        launch(plain(), how).unwrap();
        report_of(launch(strict(), how), KernelBug::AbsentLane, "thread 0 of block 0 reads lane 1, at ");
    }
}

/// The first thread of each block adds one, by a load and then a store.
#[kernel]
fn split_increment(count: &Atomic<u32>) {
    thread::sync_threads();
    if thread::index_in_block() == 0 {
        count.store(count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }
}

#[test]
fn an_update_that_only_two_threads_split_is_lost_in_every_twenty_seeds() {
    let is_lost = |seed| launch_on_zeros!(split_increment, 2, 64, plain().seed(seed)).unwrap()[0] == 1;
    assert!(Vec::from_iter((0..200).map(is_lost)).windows(20).all(|seeds| seeds.contains(&true)));
}

/// Block 0 works for a while with nothing to show, and block 1 waits for it with a timeout of a second.
#[kernel]
fn watchdog(words: &[Atomic<u32>]) {
    let start = misc::global_timer();
    if thread::block_idx_x() == 0 {
        (0..900).for_each(|_| thread::nanosleep(100));
        words[0].store(1 + words[1..].iter().map(|word| word.load(Ordering::Relaxed)).sum::<u32>(), Ordering::Release);
    }
    while words[0].load(Ordering::Acquire) == 0 {
        assert!(misc::global_timer() - start < 1_000_000_000);
    }
    // A long wait for the clock alone still ends.
    while misc::global_timer() - start < 60_000_000_000 {}
}

#[test]
fn a_timeout_does_not_fire_while_another_block_is_at_work() {
    passes(plain(), |module, stream| {
        stream.launch(&module.get(watchdog)?, LaunchConfig::new(2, 1), (&mut stream.alloc_zeroed(7000)?,))
    });
}

/// It launches with no device, because this program has a shared static, so its devices' launches run one at a time.
#[test]
fn more_launches_at_once_than_the_host_has_stacks_for_wait_for_one_another() {
    // Each has a stack for each of its 2,048 threads, and a process has 16,384 at most.
    const LAUNCHES: usize = 24;
    const AT_ONCE: usize = 8;
    static ALL_BEGUN: Barrier = Barrier::new(LAUNCHES);
    static ENOUGH_HAVE_STACKS: Barrier = Barrier::new(AT_ONCE);
    static WITH_STACKS: AtomicUsize = AtomicUsize::new(0);
    let launch = || {
        let (begun, arrived) = (std::cell::Cell::new(0), Atomic::<u32>::new(0));
        let kernel = || {
            match begun.replace(begun.get() + 1) {
                0 => _ = ALL_BEGUN.wait(),
                2047 => {
                    let others = WITH_STACKS.fetch_add(1, Ordering::SeqCst);
                    ENOUGH_HAVE_STACKS.wait();
                    WITH_STACKS.fetch_sub(1, Ordering::SeqCst);
                    assert!(others < AT_ONCE);
                }
                _ => {}
            }
            arrived.fetch_add(1, Ordering::Relaxed);
            while arrived.load(Ordering::Relaxed) < 2048 {}
        };
        let (grid, block) = ([2, 1, 1], [1024, 1, 1]);
        Launch { grid, block, multiprocessors: 1, step_limit: u64::MAX, ..Launch::default() }.run(&kernel).unwrap();
    };
    with_deadline(move || {
        std::thread::scope(|scope| (0..LAUNCHES).for_each(|_| _ = scope.spawn(launch)));
        Ok(())
    });
}
