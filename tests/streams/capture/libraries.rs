//! Other libraries' work in a graph, and their captures beside ours.

use std::thread;

use cudarc::driver::result;
use tidegate::{Error, RawStream, Result, Stream};

use super::{LEN, edges, filled, total_and_counter};
use crate::helpers::{elsewhere, on_streams};
use crate::support::{MOMENT, on_gpu};

/// Records an event behind the whole device, as a wait for a stream that nobody vouched for does.
fn wait_for_a_foreign_stream(stream: &Stream, raw: RawStream) -> Result<()> {
    // SAFETY: the caller keeps the stream alive.
    let x = unsafe { stream.device().with_foreign_stream(raw, |foreign| filled(foreign, 1)) }?;
    stream.download(&x).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn raw_work_is_captured_in_order_with_ours_inside_its_scope() {
    on_gpu(|device| {
        let stream = device.stream()?;
        let (mut x, mut y) = (stream.alloc_zeroed::<u8>(LEN)?, stream.alloc_zeroed::<u8>(LEN)?);
        let (graph, z) = stream.capture(|stream| {
            let mut z = stream.alloc::<u8>(LEN)?;
            stream.borrow_raw(|scope| -> Result<()> {
                let (x, z, raw) =
                    (scope.write(&mut x)?.get(), scope.write(&mut z)?.get(), scope.stream().as_ptr().cast());
                // SAFETY: the work is on the scope's stream, and writes what was borrowed for writing.
                unsafe { result::memset_d8_async(x, 7, LEN, raw) }.unwrap();
                stream.fill(&mut y, 8)?;
                // SAFETY: likewise.
                unsafe { result::memcpy_dtod_async(z, x, LEN, raw) }.unwrap();
                Ok(())
            })?;
            stream.alloc_copy(&z)
        })?;
        assert_eq!((edges(&graph), stream.download(&x)?), (vec![(0, 1), (1, 2), (2, 3)], vec![0; LEN]));
        device.stream()?.replay(&graph)?;
        assert_eq!([stream.download(&y)?, stream.download(&z)?], [[8; LEN], [7; LEN]]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_library_that_spoils_its_capture_fails_ours_and_nothing_else() {
    on_gpu(|device| {
        let stream = device.stream()?;
        let outcome = stream.capture(|stream| {
            let _x = filled(stream, 1)?;
            // SAFETY: the stream is alive.
            let spoil = |raw: RawStream| unsafe { result::stream::synchronize(raw.as_ptr().cast()) }.is_err();
            let scope = stream.borrow_raw(|scope| Ok::<_, Error>(spoil(scope.stream())));
            assert!(matches!(scope, Err(Error::Driver { code: 901, .. })), "{scope:?}");
            Ok::<_, Error>(())
        });
        assert!(matches!(outcome, Err(Error::Driver { code: 901, .. })), "{outcome:?}");
        assert_eq!((device.memory_stats().live_bytes, stream.download(&filled(&stream, 2)?)?), (0, vec![2; LEN]));
        Ok(())
    });
}

#[test]
fn an_event_behind_the_whole_device_waits_for_a_scope_and_does_not_spoil_it() {
    on_streams(|_, [stream, lender]| {
        let raw = lender.expose_raw();
        thread::scope(|threads| {
            let (graph, waiter) = stream.capture(|inside| {
                inside.borrow_raw(|_| {
                    let waiter = threads.spawn(|| wait_for_a_foreign_stream(&stream, raw));
                    thread::sleep(MOMENT);
                    Ok::<_, Error>(waiter)
                })
            })?;
            waiter.join().unwrap().and_then(|()| stream.replay(&graph))
        })
    });
}

#[test]
fn a_scope_that_waits_for_such_an_event_is_not_left_to_hang() {
    on_streams(|_, [stream, lender]| {
        let raw = lender.expose_raw();
        let wait = || elsewhere(|| wait_for_a_foreign_stream(&stream, raw));
        let (graph, refusal) = stream.capture(|stream| stream.borrow_raw(|_| Ok::<_, Error>(wait())))?;
        assert!(matches!(refusal, Err(Error::Capturing { .. })), "{refusal:?}");
        stream.replay(&graph).and_then(|()| wait())
    });
}

#[test]
fn a_captured_scopes_stream_is_refused_to_whoever_adopts_it() {
    on_streams(|device, [stream]| {
        // SAFETY: the stream is alive during the call.
        let adopt = |raw| unsafe { device.with_foreign_stream(raw, |foreign| foreign.alloc::<u8>(1)) };
        let (graph, refusal) =
            stream.capture(|stream| stream.borrow_raw(|scope| Ok::<_, Error>(adopt(scope.stream()))))?;
        assert!(matches!(refusal, Err(Error::Capturing { .. })), "{refusal:?}");
        stream.replay(&graph)
    });
}

#[test]
fn a_replay_waits_for_a_scope_that_has_its_buffer_and_is_refused_inside_one() {
    on_streams(|_, [stream, other]| {
        let (total, graph) = total_and_counter(&stream)?;
        thread::scope(|threads| {
            let replayer = stream.borrow_raw(|scope| -> Result<_> {
                scope.read(&total)?;
                assert!(matches!(other.replay(&graph), Err(Error::InvalidArgument { .. })));
                let replayer = threads.spawn(|| other.replay(&graph));
                thread::sleep(MOMENT);
                assert!(!replayer.is_finished());
                assert_eq!(stream.download(&total)?, [0; LEN]);
                assert_eq!(elsewhere(|| other.download(&total))?, [0; LEN]);
                Ok(replayer)
            })?;
            replayer.join().unwrap()
        })?;
        assert_eq!(stream.download(&total)?, [1; LEN]);
        Ok(())
    });
}
