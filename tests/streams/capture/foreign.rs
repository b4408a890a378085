//! Our work inside another library's graph.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaGraph, CudaStream, sys};
use tidegate::{Buffer, CapturedGraph, Device, Error, LaunchConfig, MemoryGroup, PageSet, RawStream, Result, Stream};

use super::{LEN, add_one, counter, filled};
use crate::helpers::elsewhere;
use crate::support::{LONG, MOMENT, eventually, on_device_in_child};

/// Another library's graph. On the simulated device only tidegate can open a capture, so there it is one of ours that has lent its
/// stream, to a thread that knows nothing of it.
enum Theirs {
    Cudarc(CudaGraph, Arc<CudaStream>),
    Simulated(Box<CapturedGraph>, Stream),
}

impl Theirs {
    fn capture<R: Send>(device: &Device, work: impl FnOnce(&Stream) -> Result<R> + Send) -> Result<(Self, R)> {
        // SAFETY: the stream is being captured, so it is alive.
        let on = |raw: RawStream| unsafe { device.with_foreign_stream(raw, work) };
        if device.id().is_simulated() {
            let stream = device.stream()?;
            let lend = |stream: &Stream| {
                stream.borrow_raw(|scope| {
                    let raw = scope.stream();
                    elsewhere(move || on(raw))
                })
            };
            return stream.capture(lend).map(|(graph, result)| (Self::Simulated(graph.into(), stream), result));
        }
        let stream = CudaContext::new(device.id().ordinal() as usize).unwrap().new_stream().unwrap();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let result = on(RawStream::from_ptr(stream.cu_stream().cast()));
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
        Ok((Self::Cudarc(graph, stream), result?))
    }

    fn replay_and_wait(&self) -> Result<()> {
        match self {
            Self::Cudarc(graph, stream) => graph.launch().and_then(|()| stream.synchronize()).unwrap(),
            Self::Simulated(graph, stream) => stream.replay(graph).and_then(|()| stream.synchronize())?,
        }
        Ok(())
    }
}

/// Alone in a process, since any test that waits for the whole device would spoil a capture that it cannot know of.
fn alone(test: impl FnOnce(Device, Stream) -> Result<()> + Send + 'static) {
    on_device_in_child(|device| test(device.clone(), device.stream()?));
}

/// Memory that the other library owns, and that is idle.
fn their_memory(stream: &Stream, value: u32) -> Result<Buffer<u32>> {
    let memory = filled(stream, value)?;
    stream.synchronize()?;
    // SAFETY: the owner has the memory, and never uses it. Each replay is waited for.
    unsafe { stream.adopt_memory(memory.address(), LEN, memory) }
}

fn is_refused<T>(outcome: Result<T>, cause: &str) -> bool {
    matches!(outcome, Err(Error::ForeignGraph { reason, .. }) if reason.contains(cause))
}

#[test]
fn launches_copies_fills_and_uploads_on_their_memory_become_their_nodes() {
    alone(|device, stream| {
        let [mut x, mut y, mut z] = [1, 2, 3].map(|value| their_memory(&stream, value).unwrap());
        let kernel = add_one(&stream)?;
        let (graph, ()) = Theirs::capture(&device, |captured| {
            captured.launch(&kernel, LaunchConfig::for_elements(LEN), (&mut x,))?;
            captured.copy(&x, &mut y)?;
            captured.fill(&mut z, 9)?;
            captured.upload_into(&[5], &mut z.view_mut(..1)?)
        })?;
        // The graph has the module now.
        drop(kernel);
        device.synchronize()?;
        assert_eq!(stream.download(&y)?, [2; LEN]);
        (0..3).try_for_each(|_| graph.replay_and_wait())?;
        assert_eq!((stream.download(&y)?, stream.download(&z.view(..2)?)?), (vec![4; LEN], vec![5, 9]));
        Ok(())
    });
}

#[test]
fn scratch_and_adopted_memory_live_as_long_as_their_graph_and_no_longer() {
    alone(|device, stream| {
        let (from, mut to) = (their_memory(&stream, 7)?, their_memory(&stream, 0)?);
        // A new buffer must not be given this one's memory, whose work a replay would not follow.
        let (stall, busy) = (stream.stall(LONG)?, filled(&stream, 1)?);
        let (one, address) = (device.memory_stats().live_bytes / 3, busy.address());
        drop(busy);
        let (graph, ()) = Theirs::capture(&device, |captured| {
            stall.release();
            let scratch = captured.alloc_copy(&from)?;
            assert!(scratch.address() != address || stream.query()?);
            captured.copy(&scratch, &mut to)
        })?;
        drop(from);
        device.synchronize()?;
        let others = [filled(&stream, 3)?, filled(&stream, 3)?];
        stream.synchronize().and_then(|()| graph.replay_and_wait())?;
        assert_eq!((stream.download(&to)?, device.memory_stats().live_bytes), (vec![7; LEN], 5 * one));
        others.iter().try_for_each(|other| stream.download(other).map(|found| assert_eq!(found, [3; LEN])))?;

        drop((graph, others));
        eventually(|| device.memory_stats().live_bytes == one);
        Ok(())
    });
}

#[test]
fn their_graph_has_our_buffers_as_a_borrow_would() {
    alone(|device, stream| {
        let (mut read, mut written) = (filled(&stream, 7)?, filled(&stream, 0)?);
        let (graph, ()) = Theirs::capture(&device, |captured| captured.copy(&read, &mut written))?;
        graph.replay_and_wait()?;

        assert_eq!(stream.download(&read)?, [7; LEN]);
        assert!(is_refused(stream.fill(&mut read, 1), "has this buffer"));
        assert!(is_refused(stream.download(&written), "has this buffer"));
        assert!(is_refused(counter(&stream, &mut read), "has this buffer"));
        let (second, refusal) =
            Theirs::capture(&device, |captured| captured.alloc_copy(&read).map(|_| captured.fill(&mut written, 1)))?;
        assert!(is_refused(refusal, "has this buffer"));
        let half = written.split_off(LEN / 2)?;
        assert!(is_refused(stream.download(&half), "has this buffer"));
        // SAFETY: the replay has been waited for.
        assert_eq!(stream.download(&unsafe { half.untracked() })?, [7; LEN / 2]);

        drop((graph, second));
        eventually(|| stream.fill(&mut read, 1).is_ok() && stream.download(&half).is_ok());
        Ok(())
    });
}

#[test]
fn the_host_cannot_write_pinned_memory_that_their_graph_reads() {
    alone(|device, stream| {
        let (mut pinned, mut to) = (device.alloc_pinned::<u32>(LEN)?, their_memory(&stream, 0)?);
        pinned.write()?.fill(7);
        let (graph, ()) = Theirs::capture(&device, |captured| captured.copy(&pinned, &mut to))?;
        assert!(
            is_refused(pinned.write(), "has this buffer") && is_refused(pinned.write_at(0, &[1]), "has this buffer")
        );
        assert_eq!(pinned.read()?[0], 7);
        graph.replay_and_wait()
    });
}

#[test]
fn a_capture_waits_for_our_earlier_work_on_its_buffers() {
    alone(|device, stream| {
        let mut to = their_memory(&stream, 0)?;
        stream.sleep(MOMENT)?;
        let from = filled(&stream, 7)?;
        let (graph, ()) = Theirs::capture(&device, |captured| captured.copy(&from, &mut to))?;
        graph.replay_and_wait()?;
        assert_eq!(stream.download(&to)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn what_cannot_be_made_safe_is_refused_with_its_cause_and_the_capture_goes_on() {
    alone(|device, stream| {
        let (mut theirs, mut counted) = (their_memory(&stream, 0)?, filled(&stream, 0)?);
        let ours = counter(&stream, &mut counted)?;
        let (mut sleeper, mut growing) =
            (MemoryGroup::new(&device, "sleeper")?.run(|| filled(&stream, 0))?, stream.alloc_growable(LEN)?);
        growing.resize(LEN)?;
        let cache = filled(&stream, 0)?;
        let mut set = PageSet::new(&stream, &cache, LEN)?;
        stream.update_pages(&mut set, vec![cache], &[])?;
        let unfinished = device.default_stream().alloc_zeroed::<u32>(LEN)?;

        let (graph, ()) = Theirs::capture(&device, |captured| {
            assert!(is_refused(captured.fill(&mut counted, 1), "one of tidegate's has"));
            assert!(is_refused(captured.fill(&mut sleeper, 1), "can sleep or be resized"));
            assert!(is_refused(captured.fill(&mut growing, 1u32), "can sleep or be resized"));
            assert!(is_refused(captured.gather_from_set(&set, &[0], &mut theirs), "`PageSet`"));
            assert!(is_refused(captured.copy(&unfinished, &mut theirs), "may be unfinished"));
            let waits = [
                captured.synchronize(),
                captured.record_event().map(drop),
                captured.download(&theirs).map(drop),
                captured.replay(&ours),
                captured.stall(MOMENT).map(drop),
                captured.verify_fill(&theirs, 0).map(drop),
            ];
            assert!(waits.iter().all(|outcome| matches!(outcome, Err(Error::Capturing { .. }))), "{waits:?}");
            captured.fill(&mut theirs, 7)
        })?;
        graph.replay_and_wait()?;
        assert_eq!([stream.download(&theirs)?, stream.download(&counted)?], [[7; LEN], [0; LEN]]);
        Ok(())
    });
}

#[test]
fn pages_a_raw_scope_and_borrowed_memory_are_captured_too() {
    alone(|device, stream| {
        let pages = stream.upload(&[0u32, 0, 1, 1, 2, 2])?.into_chunks(2)?;
        let lent = filled(&stream, 0)?;
        let (address, mut out) = (lent.address(), their_memory(&stream, 0)?);
        let (graph, ()) = Theirs::capture(&device, |captured| {
            captured.borrow_memory(|scope| {
                // SAFETY: `lent` is idle, and outlives the one replay.
                let mut between = unsafe { scope.write::<u32>(address, 4) }?;
                captured.gather(&[&pages[2], &pages[1]], &mut between)?;
                super::library_copy(captured, &between, &mut out)
            })
        })?;
        graph.replay_and_wait()?;
        assert_eq!(stream.download(&out.view(..5)?)?, [2, 2, 1, 1, 0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn two_streams_of_one_capture_may_share_a_buffer_only_to_read_it() {
    alone(|device, stream| {
        assert!(!device.id().is_simulated(), "this test needs a GPU");
        let [from, mut left, mut right] = [7, 0, 0].map(|value| their_memory(&stream, value).unwrap());
        let context = CudaContext::new(device.id().ordinal() as usize).unwrap();
        let [first, second] = [(); 2].map(|()| context.new_stream().unwrap());
        // SAFETY: they are dropped before cudarc's.
        let adopted = [&first, &second]
            .map(|it| unsafe { device.adopt_stream(RawStream::from_ptr(it.cu_stream().cast())) }.unwrap());

        first.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        second.join(&first).unwrap();
        adopted[0].copy(&from, &mut left)?;
        adopted[1].copy(&from, &mut right)?;
        assert!(is_refused(adopted[1].copy(&left, &mut right), "two streams"));
        first.join(&second).unwrap();
        let graph = first.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
        Theirs::Cudarc(graph, first.clone()).replay_and_wait()?;
        assert_eq!([stream.download(&left)?, stream.download(&right)?], [[7; LEN]; 2]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memory_that_their_stream_used_before_the_capture_is_refused_and_scratch_avoids_it() {
    alone(|device, stream| {
        assert!(!device.id().is_simulated(), "this test needs a GPU");
        let mut to = their_memory(&stream, 0)?;
        let theirs = CudaContext::new(device.id().ordinal() as usize).unwrap().new_stream().unwrap();
        // SAFETY: it is dropped before cudarc's.
        let adopted = unsafe { device.adopt_stream(RawStream::from_ptr(theirs.cu_stream().cast())) }?;
        let used = filled(&adopted, 1)?.address();

        theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let (mut scratch, mut reused) = (adopted.alloc_scratch::<u32>(LEN)?, adopted.alloc::<u32>(LEN)?);
        assert_eq!(reused.address(), used);
        assert!(is_refused(adopted.fill(&mut reused, 7), "`alloc_scratch`"));
        adopted.fill(&mut scratch, 7).and_then(|()| adopted.copy(&scratch, &mut to))?;
        let graph = theirs.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
        Theirs::Cudarc(graph, theirs.clone()).replay_and_wait()?;
        assert_eq!(stream.download(&to)?, [7; LEN]);
        Ok(())
    });
}
