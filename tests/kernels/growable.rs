//! Kernels in graphs over buffers that are resized between replays.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use test_kernels::features::KERNELS;
use test_kernels::features::parameters::{add_one, unlucky};
use test_kernels::for_90;
use tidegate::{
    Contents, DriverCall, GrowableBuffer, LaunchConfig, MemoryGroup, Out, Result, SimulationOptions, Stream,
};

use crate::helpers::{assert_refused, on_module};
use crate::support::{GRANULE, LONG, eventually, on_simulation};

/// The elements of a page.
const PAGE: usize = GRANULE / size_of::<u32>();

/// Far fewer threads than there are elements.
fn grid() -> LaunchConfig {
    LaunchConfig::new(2, 32)
}

fn zeros(stream: &Stream, len: usize) -> Result<GrowableBuffer<u32>> {
    let mut buffer = stream.alloc_growable(16 * PAGE)?;
    buffer.resize(len).and_then(|()| stream.fill(&mut buffer, 0)).map(|()| buffer)
}

#[test]
fn each_replay_has_the_length_of_its_call_even_while_earlier_ones_are_queued() {
    on_module(KERNELS, |module, stream| {
        let (add_one, mut buffer) = (module.get(add_one)?, zeros(&stream, 5)?);
        buffer.resize(0)?;
        let (graph, ()) = stream.capture(|stream| stream.launch(&add_one, grid(), (&mut buffer,)))?;
        buffer.resize(5).and_then(|()| stream.fill(&mut buffer, 0))?;
        let stall = stream.stall(LONG)?;
        for len in [4, 1, 0, 2, 2, 5] {
            buffer.resize(len).and_then(|()| stream.replay(&graph))?;
        }
        stall.release();
        assert_eq!(stream.download(&buffer)?, [5, 4, 2, 2, 1]);

        let warm = stream.device().driver_calls();
        stream.replay(&graph)?;
        assert_eq!(stream.device().driver_calls().since(&warm).of(DriverCall::BuildGraph), 0);
        Ok(())
    });
}

#[test]
fn a_replay_reaches_new_pages_and_none_that_have_gone() {
    on_module(KERNELS, |module, stream| {
        let (add_one, mut buffer) = (module.get(add_one)?, zeros(&stream, 1)?);
        let (graph, ()) = stream.capture(|stream| stream.launch(&add_one, grid(), (&mut buffer,)))?;
        buffer.resize(PAGE + 1).and_then(|()| stream.fill(&mut buffer, 0))?;
        let (other, device) = (stream.device().stream()?, stream.device());
        let stall = other.stall(LONG)?;
        other.replay(&graph)?;
        let check = other.verify_fill(&buffer, 1)?;
        other.replay(&graph)?;

        buffer.resize(2)?;
        assert!(device.memory_stats().pending_bytes >= GRANULE);
        stall.release();
        assert_eq!(check.wait()?, None);
        eventually(|| device.trim().is_ok() && device.memory_stats().pending_bytes == 0);
        stream.replay(&graph)?;
        assert_eq!(stream.download(&buffer)?, [3, 3]);
        Ok(())
    });
}

#[test]
fn nodes_that_conflict_only_at_a_greater_length_are_ordered() {
    on_module(KERNELS, |module, stream| {
        let (add_one, one_more) = (module.get(add_one)?, module.get(unlucky)?);
        let (mut x, mut y) = (zeros(&stream, 0)?, zeros(&stream, 0)?);
        let (graph, ()) = stream.capture(|stream| {
            stream.launch(&add_one, grid(), (&mut x,))?;
            stream.launch(&one_more, grid(), (&x, &mut y))
        })?;
        x.resize(1000).and(y.resize(900)).and_then(|()| stream.fill(&mut x, 1))?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&y)?, [3; 900]);
        Ok(())
    });
}

#[test]
fn overlapping_kernels_follow_lengths_and_a_reference_needs_an_element() {
    on_module(for_90::KERNELS, |module, stream| {
        let (square, mut chain) =
            (module.get(for_90::slow_square)?.overlapping(), [zeros(&stream, 1)?, zeros(&stream, 1)?]);
        let (two, [x, y]) = (stream.upload(&[2])?, &mut chain);
        let (graph, ()) = stream.capture(|stream| {
            stream.launch(&square, grid(), (100_000, &two, &mut *x))?;
            stream.launch(&square, grid(), (100_000, &two, &mut *y))?;
            stream.launch(&square, grid(), (0, &*y, &mut *x))
        })?;
        x.resize(300).and(y.resize(0))?;
        assert_refused(stream.replay(&graph), "argument 1, which is empty");
        y.resize(70).and_then(|()| stream.replay(&graph))?;
        assert_eq!((stream.download(x)?, stream.download(y)?), (vec![26; 300], vec![5; 70]));
        Ok(())
    });
}

#[test]
fn a_view_and_a_kernel_that_is_bound_by_hand_keep_the_length_that_was_captured() {
    on_module(KERNELS, |module, stream| {
        let (safe, mut buffer) = (module.get(add_one)?, zeros(&stream, 2)?);
        // SAFETY: that is its signature.
        let by_hand = unsafe { module.kernel::<(Out<u32>,)>(safe.name()) }?
            .with_simulated_body(|_, (y,)| y.iter_mut().for_each(|y| *y += 1));
        let (of_view, ()) = stream.capture(|stream| stream.launch(&safe, grid(), (&mut buffer.view_mut(..)?,)))?;
        let (of_other, ()) = stream.capture(|stream| stream.launch(&by_hand, grid(), (&mut buffer,)))?;
        let (of_library, _) = stream.capture(|stream| stream.borrow_raw(|scope| scope.read(&buffer)))?;
        for graph in [of_view, of_other, of_library] {
            buffer.resize(1)?;
            assert_refused(stream.replay(&graph), "shortened to 4");
            buffer.resize(3).and_then(|()| stream.replay(&graph))?;
            stream.fill(&mut buffer.view_mut(2..)?, 0).and_then(|()| stream.replay(&graph))?;
            assert_eq!(stream.download(&buffer)?[2], 0);
        }
        assert_eq!(stream.download(&buffer)?[0], 4);
        Ok(())
    });
}

#[test]
fn each_replay_is_done_whole_or_refused_while_another_thread_resizes_and_sleeps() {
    on_module(KERNELS, |module, stream| {
        let (add_one, group) = (module.get(add_one)?, MemoryGroup::new(stream.device(), "cache")?);
        let (mut buffer, is_over) = (group.run(|| zeros(&stream, 100))?, AtomicBool::new(false));
        let (graph, ()) = stream.capture(|stream| stream.launch(&add_one, grid(), (&mut buffer,)))?;
        let mut resize = |len| {
            buffer.resize(len).and_then(|()| group.sleep(Contents::Keep))?;
            group.wake().map(|()| thread::yield_now())
        };
        let replays = thread::scope(|threads| {
            let replayer = threads.spawn(|| {
                let mut count = 0;
                while !is_over.load(SeqCst) {
                    count += u32::from(stream.replay(&graph).is_ok());
                    stream.synchronize()?;
                }
                Ok(count)
            });
            let outcome = (0..300).try_for_each(|round| resize([1, 100, 3][round % 3]));
            is_over.store(true, SeqCst);
            outcome.and(replayer.join().unwrap())
        })?;
        assert_eq!(stream.download(&buffer)?[0], replays);
        Ok(())
    });
}

#[test]
fn a_peers_graph_that_was_captured_over_an_empty_buffer_reaches_it_or_is_refused() {
    for can_reach in [true, false] {
        on_simulation(SimulationOptions::new().devices(2).peer_access(can_reach), move |simulation| {
            let [ours, theirs] = [0, 1].map(|at| simulation.devices()[at].stream().unwrap());
            let one_more = theirs.device().load_kernels(KERNELS)?.get(unlucky)?;
            let (mut x, mut y) = (zeros(&ours, 0)?, theirs.alloc(2)?);
            let (graph, ()) = theirs.capture(|theirs| theirs.launch(&one_more, grid(), (&x, &mut y)))?;
            x.resize(2).and_then(|()| ours.fill(&mut x, 4))?;
            if can_reach {
                assert_eq!(theirs.replay(&graph).and_then(|()| theirs.download(&y))?, [5, 5]);
            } else {
                assert_refused(theirs.replay(&graph), "cannot reach each other");
            }
            Ok(())
        });
    }
}
