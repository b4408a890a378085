//! What the simulated device finds inside kernels, beyond the corpus in `tests/kernels`.

use test_kernels::features::threads::relay;
use test_kernels::rust_cuda::copy_page;
use tidegate::{
    Device, Error, In, KernelBug, LaunchConfig, Module, Out, OutPtr, Pages, RaceKind, Result, SimulationOptions, Stream,
};
use tidegate_device::prelude::*;

use crate::launching::{launch_on_zeros, passes, plain, report_of, run, strict};
use crate::support::{KIB, MIB};

const SCATTER_LINE: u32 = line!() + 3;
#[kernel]
fn scatter(places: &[u32], out: &[Cell<u32>]) {
    out[places[thread::global_index()] as usize].set(1);
}

#[test]
fn two_blocks_that_write_one_element_race_even_with_one_value_and_a_million_threads_between() {
    let outcome = run(plain(), |module, stream| {
        let (mut places, mut out) = (stream.alloc(MIB)?, stream.alloc(MIB)?);
        stream.write_sequence(&mut places, 0, 1)?;
        stream.fill(&mut places.view_mut(MIB - 1..)?, 7)?;
        stream.launch(&module.get(scatter)?, LaunchConfig::for_elements(MIB), (&places, &mut out))
    });
    let report = report_of(outcome, KernelBug::Race, "element 7 of `out`");
    let threads =
        Vec::from_iter(report.threads.iter().map(|it| (it.id.block[0], it.id.thread[0], it.at.as_ref().unwrap().line)));
    assert_eq!(threads, [(0, 7, SCATTER_LINE), (4095, 255, SCATTER_LINE)]);
}

#[test]
fn a_fence_in_too_narrow_a_scope_orders_nothing() {
    let outcome = run(plain(), |module, stream| {
        stream.launch(&module.get(relay)?, LaunchConfig::new(2, 2), (&mut stream.alloc_zeroed(4)?, true))
    });
    report_of(outcome, KernelBug::Race, "no barrier spans blocks");
}

#[kernel]
fn wait_apart(_: &[Cell<u32>]) {
    match thread::index_in_block() {
        0 => thread::sync_threads(),
        _ => thread::sync_threads(),
    }
}

#[test]
fn threads_at_two_barriers_are_reported_with_both_lines() {
    let outcome = launch_on_zeros!(wait_apart, 1, 64, plain());
    let report = report_of(outcome, KernelBug::DivergentBarrier, "two barriers");
    assert_ne!(report.threads[0].at, report.threads[1].at);
}

#[kernel(instances(<{ 12 * 1024 }>, <{ 12 * 1024 + 1 }>))]
fn take_shared<const FLOATS: usize>() {
    shared![f32; FLOATS][0].set(0.0);
}

#[test]
fn more_shared_memory_than_a_card_has_is_reported() {
    const MOST: usize = 12 * KIB;
    let launch = |is_over: bool, dynamic: usize| {
        run(plain(), |module, stream| {
            let kernel =
                if is_over { module.get(take_shared::<{ MOST + 1 }>) } else { module.get(take_shared::<MOST>) };
            stream.launch(&kernel?, LaunchConfig::new(1, 1).with_shared_memory(dynamic), ())
        })
    };
    launch(false, 179 * KIB).unwrap();
    report_of(launch(true, 0), KernelBug::TooMuchSharedMemory, "49156 static bytes");
    report_of(launch(false, 179 * KIB + 1), KernelBug::TooMuchSharedMemory, "183297 dynamic");
}

#[kernel]
fn poll(flag: &Atomic<u32>, times: u32) {
    (0..times).for_each(|_| _ = flag.load(Ordering::Relaxed));
}

#[test]
fn the_limit_on_steps_without_progress_can_be_set() {
    let launch = |times| {
        run(plain().step_limit(5000), |module, stream| {
            stream.launch(&module.get(poll)?, LaunchConfig::new(3, 1), (&mut stream.alloc_zeroed(1)?, times))
        })
    };
    launch(5000).unwrap();
    report_of(launch(5001), KernelBug::NoProgress, "in 5000 steps");
}

#[kernel]
fn take_number(next: &Atomic<u32>, numbers: PerThread<u32>) {
    *numbers.mine().unwrap().1 = next.fetch_add(1, Ordering::Relaxed);
}

#[test]
fn the_seed_picks_the_order_of_threads_and_of_resident_blocks_which_come_in_rising_order() {
    let order = |seed| {
        let numbers = run(plain().seed(seed), |module, stream| {
            let (mut next, mut numbers) = (stream.alloc_zeroed(1)?, stream.alloc(100 * 256)?);
            stream.launch(&module.get(take_number)?, LaunchConfig::new(100, 256), (&mut next, &mut numbers))?;
            stream.download(&numbers)
        });
        numbers.unwrap()
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
    let spans =
        Vec::from_iter(order(3).chunks(256).map(|block| (*block.iter().min().unwrap(), *block.iter().max().unwrap())));
    let unfinished_at = |block: usize| spans[..block].iter().filter(|earlier| earlier.1 > spans[block].0).count();
    // Eight such blocks are resident.
    assert_eq!((0..100).map(unfinished_at).max(), Some(7));
}

#[kernel]
fn double_cells(x: &[ReadCell<u32>], out: PerThread<u32>) {
    out.for_each(|(i, out)| *out = x[i].get().wrapping_mul(2));
}

#[kernel]
fn copy_slice(x: &[u32], out: PerThread<u32>) {
    out.for_each(|(i, out)| *out = x[i]);
}

#[test]
fn a_read_of_unwritten_device_memory_is_reported_when_strict_even_in_reused_memory() {
    let launch = |options, is_seen: bool, written: usize| {
        run(options, |module, stream| {
            drop(stream.alloc_zeroed::<u32>(100)?);
            let (mut x, mut out) = (stream.alloc(100)?, stream.alloc(100)?);
            // A kernel may write what looks like poison.
            stream.fill(&mut x.view_mut(..written)?, u32::MAX)?;
            let kernel = if is_seen { module.get(double_cells) } else { module.get(copy_slice) };
            stream.launch(&kernel?, LaunchConfig::new(2, 64), (&x, &mut out))?;
            stream.download(&out).map(drop)
        })
    };
    for is_seen in [true, false] {
        launch(strict(), is_seen, 100).and_then(|()| launch(plain(), is_seen, 99)).unwrap();
        let report = report_of(launch(strict(), is_seen, 99), KernelBug::UnwrittenRead, "element 99 of `");
        assert!(report.problem.contains("`x`") && report.threads[0].id.thread == [35, 0, 0], "{report}");
        assert_eq!(report.threads[0].at.is_some(), is_seen);
    }
}

#[test]
fn a_download_of_unwritten_memory_is_an_error_when_strict_and_the_device_goes_on() {
    let download = |_: &Module, stream: &Stream| {
        let mut x = stream.alloc::<u32>(8 * MIB)?;
        stream.fill(&mut x.view_mut(..7 * MIB)?, 1)?;
        // Moving it about is no use of it.
        let copy = stream.alloc_copy(&x)?;
        let outcome = stream.download(&copy).map(drop);
        assert_eq!(stream.download(&copy.view(7 * MIB - 2..7 * MIB)?)?, [1, 1]);
        if let Err(Error::Race { report, .. }) = &outcome {
            assert_eq!((report.kind, report.bytes.start), (RaceKind::Unwritten, copy.address().byte_add(28 * MIB)));
            assert_eq!(report.later.caller.unwrap().file(), file!());
        }
        outcome
    };
    passes(plain(), download);
    assert!(matches!(run(strict(), download), Err(Error::Race { .. })));
}

#[test]
fn what_another_library_was_lent_for_writing_counts_as_written() {
    passes(strict(), |_, stream| {
        let mut x = stream.alloc::<u32>(4)?;
        stream.borrow_raw(|scope| scope.write(&mut x))?;
        stream.download(&x).map(drop)
    });
}

/// Copies between two of 1,000 pages, with 400 listed as read and 401 as written.
fn copy_raw_page(options: SimulationOptions, from: usize, to: usize) -> Result<()> {
    run(options, |module, stream| {
        let mut pages = stream.alloc_zeroed::<u32>(1000 * 256)?.into_chunks(256)?;
        stream.fill(&mut pages[400], 4)?;
        let (base, (read, written)) = (pages[0].address(), pages[400..402].split_at_mut(1));
        // SAFETY: the pages are in the cache. The tests expect a use of one that is not listed to be caught.
        let kernel = unsafe { module.get_unchecked(copy_page) }?;
        stream.launch(&kernel, LaunchConfig::new(1, 256), (Pages::new(base, read, written), 256, from, to))?;
        stream.download(&pages[402]).map(|neighbour| assert_eq!(neighbour, [0; 256]))
    })
}

#[test]
fn a_raw_pointer_that_strays_to_another_page_is_reported() {
    copy_raw_page(strict(), 400, 401).unwrap();
    for (from, to) in [(400, 0), (400, 402), (400, 999), (401, 400)] {
        let words = format!("element {} ", 256 * to);
        let report = report_of(copy_raw_page(plain(), from, to), KernelBug::UnlistedPage, &words);
        assert_eq!(report.threads[0].id.thread, [0; 3]);
    }
    report_of(copy_raw_page(strict(), 7, 401), KernelBug::OutOfBounds, "depends on memory outside the arguments");
}

const OTHER_PTX: &str =
    ".version 8.0\n.entry mark(.param .u64 out, .param .u64 index)\n.maxntid 64\n{\n.shared .b8 tile[1024];\n}";

#[test]
fn a_simulated_body_that_writes_past_its_pointer_is_reported_when_strict() {
    let mark = |options, index: usize| {
        run(options, |_, stream| {
            // SAFETY: the body writes within the allocator's rounding. The test expects that to be caught.
            let kernel = unsafe { stream.device().load_module(OTHER_PTX)?.kernel::<(OutPtr<u32>, usize)>("mark") }?
                .with_simulated_body(|_, (out, index)| unsafe { out.add(index).write(0) });
            stream.launch(&kernel, LaunchConfig::new(1, 1), (&mut stream.alloc(10)?, index))
        })
    };
    mark(strict(), 9).and_then(|()| mark(plain(), 10)).unwrap();
    report_of(mark(strict(), 10), KernelBug::OutOfBounds, "element 10 of argument 0 is written, but it has 10");
}

#[test]
fn a_binding_or_a_launch_that_the_ptx_forbids_is_refused_when_strict() {
    // SAFETY: nothing is launched.
    let bind_wrongly = |device: &Device| unsafe { device.load_module(OTHER_PTX)?.kernel::<(In<u32>, u32)>("mark") };
    passes(plain(), move |_, stream| bind_wrongly(stream.device()).map(drop));
    passes(strict(), move |_, stream| {
        let refusal = bind_wrongly(stream.device()).unwrap_err().to_string();
        let expected = "`mark` has parameters of [8, 8] bytes, but the signature gives [8, 8, 4]";
        assert!(refusal.contains(expected), "{refusal}");
        // SAFETY: the body does nothing.
        let kernel = unsafe { stream.device().load_module(OTHER_PTX)?.kernel::<(Out<u32>,)>("mark") }?;
        let (kernel, mut out) = (kernel.with_simulated_body(|_, _| ()), stream.alloc(1)?);
        let mut launch = |threads: u32, bytes| {
            stream.launch(&kernel, LaunchConfig::new(1, threads).with_shared_memory(bytes), (&mut out,))
        };
        assert!(launch(65, 0).is_err() && launch(64, 226 * KIB + 1).is_err());
        launch(64, 226 * KIB)
    });
}

/// The library launches them on one simulated thread, and unchecked.
#[test]
fn the_built_in_kernels_pass_every_check_in_a_launch_like_a_gpus() {
    use tidegate_kernels::{copy, fill, sequence};
    passes(strict(), |module, stream| {
        let (config, mut bytes, mut copied) = (LaunchConfig::new(3, 80), stream.alloc(5001)?, stream.alloc(5001)?);
        stream.launch(&module.get(fill::fill)?, config, (&mut bytes, [0; 2]))?;
        stream.launch(&module.get(sequence::write_sequence::<u8>)?, config, (&mut bytes.view_mut(3..4000)?, 1, 2))?;
        stream.launch(&module.get(copy::copy)?, config, (&bytes, &mut copied))?;
        let mut tally = stream.alloc_zeroed(2)?;
        stream.launch(&module.get(sequence::verify::<u8>)?, config, (&copied.view(3..)?, 1, 2, &mut tally))?;
        stream.download(&tally).map(|tally| assert_eq!(tally, [1001, !3997]))
    });
}
