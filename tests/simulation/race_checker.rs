//! The simulated device's race checker. The `unsafe` blocks here break their contracts on purpose, which
//! is harmless on a device that refuses the work.

use std::fmt::Debug;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use tidegate::{
    AllocOptions, Buffer, CsrGraph, Device, DeviceAddress, Error, HostAccessibleAllocator, Kernel, LaunchConfig,
    Memory, Out, PinnedVec, RaceKind, RaceReport, Result, SimulationOptions, Source, Stream, ViewMut,
};

use crate::support::{LONG, MIB, eventually, on_simulation};

/// Runs `test` on a simulated device and two of its streams.
fn on_two_streams(test: impl FnOnce(&Device, Stream, Stream) -> Result<()> + Send + 'static) {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        test(device, device.stream()?, device.stream()?)
    });
}

fn untracked<M: Memory>(buffer: &Buffer<u32, M>) -> ViewMut<'_, u32> {
    // SAFETY: the checker refuses whatever breaks the contract.
    unsafe { buffer.untracked() }
}

#[track_caller]
fn report_of(outcome: Result<impl Debug>) -> RaceReport {
    match outcome {
        Err(Error::Race { report, .. }) => *report,
        other => panic!("expected a race, but got {other:?}"),
    }
}

/// A kernel that writes its argument, and runs `body`.
fn kernel(device: &Device, body: impl Fn() + Send + Sync + 'static) -> Result<Kernel<(Out<u32>,)>> {
    // SAFETY: it runs only on the simulated device, where the body touches nothing.
    let kernel = unsafe { device.load_module(".version 8.0 .entry touch(")?.kernel("touch") }?;
    Ok(kernel.with_simulated_body(move |_, _| body()))
}

#[test]
fn a_report_names_both_accesses_the_bytes_and_the_missing_wait() {
    on_two_streams(|_, a, b| {
        let (mut x, mut y) = (a.alloc::<u32>(100)?, b.alloc::<u32>(50)?);
        let (filled, fill_line) = (a.fill(&mut x.view_mut(10..60)?, 1), line!());
        let (copied, copy_line) = (b.copy(&untracked(&x).view(50..)?, &mut y), line!());
        filled?;

        let report = report_of(copied);
        assert_eq!(report.kind, RaceKind::MissingWait);
        assert_eq!(report.bytes, x.address().byte_add(200)..x.address().byte_add(240));
        let (text, a, b, file) = (report.to_string(), a.id(), b.id(), file!());
        assert!(text.contains(&format!("a write by kernel `fill` on {a}, at {file}:{fill_line}:")), "{text}");
        assert!(text.contains(&format!("a read by a copy on {b}, at {file}:{copy_line}:")), "{text}");
        assert!(text.contains(&format!("make {b} wait for {a}")), "{text}");
        Ok(())
    });
}

#[test]
fn accesses_conflict_only_if_they_overlap_and_one_writes() {
    on_two_streams(|_, a, b| {
        let access = |stream: &Stream, x: &Buffer<u32>, range, writes| match writes {
            true => stream.fill(&mut untracked(x).view_mut(range)?, 1),
            false => stream.copy(&untracked(x).view(range)?, &mut stream.alloc(8)?),
        };
        for (first_writes, second_writes) in [(false, false), (false, true), (true, false), (true, true)] {
            for start in 0..=16 {
                let x = a.alloc::<u32>(24)?;
                access(&a, &x, 8..16, first_writes)?;
                let outcome = access(&b, &x, start..start + 8, second_writes);
                let conflicts = (first_writes || second_writes) && (1..16).contains(&start);
                let is_race = matches!(outcome, Err(Error::Race { .. }));
                assert_eq!(is_race, conflicts, "{first_writes} {second_writes} {start}");
                a.device().synchronize()?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_write_must_follow_the_reads_of_every_stream() {
    on_two_streams(|device, a, b| {
        let (c, x) = (device.stream()?, a.alloc::<u32>(4)?);
        let _copies = (a.alloc_copy(&x)?, b.alloc_copy(&x)?);
        c.wait_stream(&b)?;
        assert_eq!(report_of(c.fill(&mut untracked(&x), 1)).earlier.unwrap().stream, Some(a.id()));
        c.wait_stream(&a)?;
        c.fill(&mut untracked(&x), 1)
    });
}

#[test]
fn every_kind_of_wait_orders_the_accesses() {
    let waits: [fn(&Stream, &Stream) -> Result<()>; 6] = [
        |first, second| second.wait_stream(first),
        |first, second| second.wait_event(&first.record_event()?),
        |first, _| first.synchronize(),
        |first, _| first.device().synchronize(),
        |first, _| thread::scope(|scope| scope.spawn(|| first.synchronize()).join().unwrap()),
        |first, second| {
            let between = first.device().stream()?;
            between.wait_stream(first)?;
            second.wait_stream(&between)
        },
    ];
    for wait in waits {
        on_two_streams(move |_, a, b| {
            let mut x = a.alloc(1)?;
            a.fill(&mut x, 7)?;
            assert_eq!(report_of(b.download(&untracked(&x))).kind, RaceKind::MissingWait);
            wait(&a, &b)?;
            assert_eq!(b.download(&untracked(&x))?, [7]);
            Ok(())
        });
    }
}

#[test]
fn an_event_orders_nothing_that_was_queued_after_it() {
    on_two_streams(|_, a, b| {
        let mut x = a.alloc_zeroed::<u32>(4)?;
        let too_early = a.record_event()?;
        a.fill(&mut x, 1)?;
        b.wait_event(&too_early)?;
        too_early.synchronize()?;
        assert_eq!(report_of(b.download(&untracked(&x))).kind, RaceKind::MissingWait);
        Ok(())
    });
}

#[test]
fn work_that_merely_happened_to_run_is_not_ordered() {
    on_two_streams(|device, a, b| {
        let (ran, runs) = mpsc::channel();
        let (touch, mut x) = (kernel(device, move || _ = ran.send(()))?, a.alloc(4)?);
        a.launch(&touch, LaunchConfig::new(1, 1), (&mut x,))?;
        runs.recv().unwrap();
        assert_eq!(report_of(b.fill(&mut untracked(&x), 1)).earlier.unwrap().operation, "kernel `touch`");
        Ok(())
    });
}

#[test]
fn a_race_between_devices_is_reported() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let (a, b) = (simulation.devices()[0].stream()?, simulation.devices()[1].stream()?);
        let x = a.upload(&[7])?;
        assert_eq!(report_of(b.alloc_copy(&untracked(&x))).kind, RaceKind::MissingWait);
        assert_eq!(b.download(&b.alloc_copy(&x)?)?, [7]);
        Ok(())
    });
}

#[test]
fn the_host_races_with_unfinished_work_on_pinned_memory() {
    on_two_streams(|device, a, _| {
        let mut staging = device.alloc_pinned::<u32>(4)?;
        let _copy = a.alloc_copy(&untracked(&staging))?;
        staging.read()?;
        let report = report_of(staging.write());
        assert_eq!((report.later.operation.as_str(), report.later.stream), ("the host", None));
        a.synchronize()?;
        staging.write().map(drop)
    });
}

#[test]
fn checking_a_host_access_waits_for_no_kernel_and_calls_no_driver() {
    on_two_streams(|device, a, _| {
        let barrier = Arc::new(Barrier::new(2));
        let inside = barrier.clone();
        let touch = kernel(device, move || (0..2).for_each(|_| _ = inside.wait()))?;
        let mut staging = device.alloc_pinned::<u32>(4)?;
        a.launch(&touch, LaunchConfig::new(1, 1), (&mut a.alloc(4)?,))?;

        barrier.wait();
        let before = device.driver_calls();
        staging.write()?.fill(1);
        assert_eq!(device.driver_calls(), before);
        barrier.wait();
        Ok(())
    });
}

#[test]
fn reuse_under_unrecorded_work_is_reported_and_record_stream_mends_it() {
    for is_recorded in [false, true] {
        on_two_streams(move |_, a, b| {
            let x = a.alloc_zeroed::<u32>(4)?;
            b.wait_stream(&a)?;
            let _copy = b.alloc_copy(&untracked(&x))?;
            if is_recorded {
                x.record_stream(&b)?;
            }
            drop(x);
            let kind = a.alloc_zeroed::<u32>(4).err().map(|error| report_of(Err::<(), _>(error)).kind);
            assert_eq!(kind, (!is_recorded).then_some(RaceKind::ReusedWhileInUse));
            Ok(())
        });
    }
}

#[test]
fn unmapping_under_unfinished_work_is_refused() {
    on_two_streams(|device, a, b| {
        let x = a.alloc::<u32>(MIB)?;
        b.fill(&mut untracked(&x), 1)?;
        drop(x);
        assert_eq!(report_of(device.trim()).kind, RaceKind::FreedWhileInUse);
        b.synchronize()?;
        assert!(device.trim()? >= 4 * MIB);
        Ok(())
    });
}

#[test]
fn a_free_under_unfinished_work_is_reported_by_a_later_call() {
    for source in [Source::Plain, Source::DriverPool] {
        on_two_streams(move |device, a, b| {
            let x = a.alloc_with::<u32>(4, AllocOptions::new().source(source))?;
            b.wait_stream(&a)?;
            let _stall = b.stall(LONG)?;
            b.fill(&mut untracked(&x), 1)?;
            drop(x);
            let mut outcome = Ok(());
            eventually(|| {
                outcome = device.synchronize_timeout(Duration::ZERO);
                !matches!(outcome, Err(Error::Timeout { .. }))
            });
            assert_eq!(report_of(outcome).kind, RaceKind::FreedWhileInUse);
            Ok(())
        });
    }
}

#[test]
fn pool_memory_cannot_be_used_before_its_stream_has_allocated_it() {
    on_two_streams(|_, a, b| {
        let mut x = a.alloc_with::<u32>(4, AllocOptions::new().source(Source::DriverPool))?;
        assert_eq!(report_of(b.fill(&mut untracked(&x), 1)).kind, RaceKind::MissingWait);
        b.fill(&mut x, 1)
    });
}

#[test]
fn work_on_a_dropped_buffer_or_a_freed_raw_block_is_a_use_after_free() {
    fn use_around_free(stream: &Stream, address: DeviceAddress, free: impl FnOnce()) -> Result<()> {
        // SAFETY: nothing keeps the memory allocated, and the checker refuses the work once it has been freed.
        let mut alias = unsafe { stream.adopt_memory::<u32>(address, 4, ()) }?;
        stream.fill(&mut alias, 1)?;
        stream.synchronize()?;
        free();
        assert_eq!(report_of(stream.fill(&mut alias, 2)).kind, RaceKind::UseAfterFree);
        Ok(())
    }
    on_two_streams(|device, a, _| {
        for source in [Source::Caching, Source::Plain, Source::DriverPool] {
            let x = a.alloc_with::<u32>(4, AllocOptions::new().source(source))?;
            use_around_free(&a, x.address(), || drop(x))?;
        }
        let allocator = HostAccessibleAllocator::new(device)?;
        let address = allocator.alloc_raw(16)?;
        use_around_free(&a, address, || allocator.free_raw(address).unwrap())
    });
}

#[test]
fn work_past_the_end_of_a_buffer_is_out_of_bounds() {
    on_two_streams(|_, a, _| {
        let x = a.alloc::<u32>(4)?;
        // SAFETY: the length is one too many, and the checker refuses the work.
        let mut alias = unsafe { a.adopt_memory::<u32>(x.address().byte_add(4), 4, ()) }?;
        let report = report_of(a.fill(&mut alias, 1));
        assert_eq!(report.kind, RaceKind::OutOfBounds);
        assert_eq!(report.bytes, x.address().byte_add(16)..x.address().byte_add(20));
        Ok(())
    });
}

#[test]
fn without_the_checker_racing_work_runs() {
    on_simulation(SimulationOptions::new().race_checker(false), |simulation| {
        let (a, b) = (simulation.devices()[0].stream()?, simulation.devices()[0].stream()?);
        let mut x = a.upload(&[1])?;
        a.synchronize()?;
        let _stall = a.stall(LONG)?;
        a.fill(&mut x, 2)?;
        assert_eq!(b.download(&untracked(&x))?, [1]);
        Ok(())
    });
}

/// Requires that each call is refused, and that the report gives its own line.
macro_rules! each_is_reported_at_its_line {
    ($($call:expr;)*) => {$(
        let caller = report_of($call).later.caller.unwrap();
        let line = include_str!("race_checker.rs").lines().nth(caller.line() as usize - 1).unwrap_or_default();
        assert_eq!((caller.file(), line.trim().trim_end_matches(';')), (file!(), stringify!($call)));
    )*};
}

#[test]
fn every_operation_is_reported_at_its_callers_line() {
    on_two_streams(|device, a, b| {
        let (touch, one) = (kernel(device, || ())?, LaunchConfig::new(1, 1));
        let (raced, mut pinned, mut y) = (a.alloc_zeroed::<u32>(6)?, device.alloc_pinned::<u32>(6)?, b.alloc(6)?);
        let (mut x, mut triples) = (untracked(&raced), untracked(&raced).cast::<[u32; 3]>()?);
        a.fill(&mut untracked(&pinned), 1)?;
        let mut table = HostAccessibleAllocator::new(device)?.alloc::<u32>(1)?;
        a.fill(&mut untracked(&table), 1)?;
        let (host_graph, graph) = (CsrGraph::random(6, 6, 0)?, b.random_graph(6, 6, 0)?);
        let (features, mut sums) = (untracked(&raced).cast::<f32>()?, b.alloc(6)?);
        // The next buffer of each kind gets memory that `a` is still writing.
        a.fill(&mut untracked(&b.alloc(64)?), 1)?;
        a.fill(&mut untracked(&device.alloc_pinned(2048)?), 1)?;
        let mut vector = PinnedVec::<u32>::new(device);
        each_is_reported_at_its_line! {
            b.launch(&touch, one, (&mut x,));
            b.copy(&x, &mut y);
            b.alloc_copy(&x);
            b.upload(&[1u32]);
            b.upload_into(&[1; 6], &mut x);
            b.download(&x);
            b.download_timeout(&x, LONG);
            b.alloc_zeroed::<u32>(1);
            b.fill(&mut x, 1);
            b.fill(&mut triples, [1, 2, 3]);
            b.fake_attention(&mut x, 1, Duration::ZERO);
            b.write_sequence(&mut x, 1, 1);
            b.verify_sequence(&x, 1, 1);
            b.verify_fill(&x, 1);
            b.upload_graph(&host_graph);
            b.random_graph(6, 6, 0);
            b.copy_u_sum(&graph, &features, 1, &mut sums);
            graph.copy_u_sum(&features, 1);
            table.read_at(0, &mut [0]);
            table.read_at_timeout(0, &mut [0], LONG);
            table.try_read_at(0, &mut [0]);
            table.write_at(0, &[0]);
            table.write_at_timeout(0, &[0], LONG);
            table.try_write_at(0, &[0]);
            pinned.read();
            pinned.read_timeout(LONG);
            pinned.write();
            pinned.write_timeout(LONG);
            vector.reserve(2048);
            vector.resize(2048, 1);
            vector.extend_from_slice(&[1; 2048]);
        }
        Ok(())
    });
}
