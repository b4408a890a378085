//! What a graph cannot hold, captures that fail, and what other threads do meanwhile.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tidegate::{ContextProgress, CpuGpuEvent, Device, DriverCall, Error, Result, SimulationOptions, Source, Stream};

use super::{LEN, counter, filled};
use crate::helpers::{elsewhere, on_simulated_streams, on_streams};
use crate::support::{LONG, MIB, alloc_from, on_device_in_child, on_simulation};

#[test]
fn a_call_that_cannot_be_captured_is_refused_by_name_and_the_capture_goes_on() {
    on_streams(|device, [stream]| {
        let (mut x, mut pinned, event) =
            (filled(&stream, 0)?, device.alloc_pinned::<u32>(LEN)?, stream.record_event()?);
        let (earlier, (mut layers, progress)) = (counter(&stream, &mut x)?, ContextProgress::pair(&device, 1));
        let (mut recorder, mut waiter) = CpuGpuEvent::pair(&device);
        layers.record(0, &stream)?;
        let (graph, ()) = stream.capture(|stream| {
            stream.copy(&x, &mut pinned)?;
            let outcomes = [
                ("download", stream.download(&x).map(drop)),
                ("download_timeout", stream.download_timeout(&x, LONG).map(drop)),
                ("synchronize", stream.synchronize()),
                ("synchronize_timeout", stream.synchronize_timeout(LONG)),
                ("query", stream.query().map(drop)),
                ("Device::synchronize", device.synchronize()),
                ("record_event", stream.record_event().map(drop)),
                ("record_timed_event", stream.record_timed_event().map(drop)),
                ("wait_event", stream.wait_event(&event)),
                ("verify_fill", stream.verify_fill(&x, 0).map(drop)),
                ("verify_sequence", stream.verify_sequence(&x, 0, 0).map(drop)),
                ("read_at", pinned.read_at(0, &mut [0])),
                ("CpuGpuRecorder::record", recorder.record(stream)),
                ("CpuGpuEvent::wait", waiter.wait(stream)),
                ("ContextProgress::wait_on", progress.wait_on(0, stream)),
                ("ContextProgress::wait", progress.wait(0)),
                ("Event::synchronize", event.synchronize()),
                ("download_into", stream.download_into(&x, &mut [0; LEN])),
                ("replay", stream.replay(&earlier)),
                ("capture", stream.capture(|_| Ok(())).map(drop)),
            ];
            for (name, outcome) in outcomes {
                let is_named = matches!(outcome, Err(Error::NotCapturable { call, .. }) if call == name);
                assert!(is_named, "{name}: {outcome:?}");
            }
            stream.fill(&mut x, 5)
        })?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&x)?, [5; LEN]);
        Ok(())
    });
}

#[test]
fn an_error_or_a_panic_leaves_the_stream_usable_and_leaks_nothing() {
    on_streams(|device, [stream]| {
        let (mut x, mut escaped) = (filled(&stream, 1)?, Vec::new());
        for panics in [false, true] {
            let before = device.driver_calls();
            let work = |stream: &Stream| {
                escaped.push(stream.upload(&[2; LEN])?);
                stream.copy(&escaped[escaped.len() - 1], &mut x)?;
                stream.borrow_raw(|_| if panics { panic!("on purpose") } else { stream.synchronize() })
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| stream.capture(work)));
            assert!(if panics { outcome.is_err() } else { matches!(outcome, Ok(Err(Error::NotCapturable { .. }))) });

            assert_eq!(stream.download(&x)?, [1; LEN]);
            device.synchronize()?;
            let calls = device.driver_calls().since(&before);
            assert_eq!([calls.of(DriverCall::DestroyGraph), calls.of(DriverCall::DestroyStream)], [1, 1]);
            assert_eq!((device.memory_stats().live_bytes, device.pinned_pool().stats().in_use_bytes), (4 * LEN, 0));
        }
        let refusal = stream.copy(&escaped[0], &mut x).unwrap_err();
        assert!(refusal.to_string().contains("a capture that has not finished, or that failed"), "{refusal}");
        Ok(())
    });
}

/// All that another thread can do to a device, with frees that the reclaimer must make.
fn do_everything(device: &Device, shared: &Stream) -> Result<()> {
    let x = filled(shared, 4)?;
    assert_eq!(device.stream()?.download(&x)?, [4; LEN]);
    drop([alloc_from(shared, Source::Plain, MIB)?, alloc_from(shared, Source::DriverPool, MIB)?]);
    drop(device.pin(vec![0u8; MIB])?);
    let mut total = filled(shared, 0)?;
    shared.replay(&counter(shared, &mut total)?)?;
    assert_eq!(shared.download(&total)?, [1; LEN]);
    device.synchronize()?;
    device.trim().map(drop)
}

#[test]
fn other_threads_go_on_as_usual_even_on_the_same_stream() {
    on_streams(|device, [stream]| {
        let (graph, y) = stream.capture(|stream| {
            let x = filled(stream, 9)?;
            elsewhere(|| do_everything(&device, stream))?;
            let early = elsewhere(|| stream.download(&x));
            assert!(matches!(early, Err(Error::InvalidArgument { .. })), "{early:?}");
            stream.alloc_copy(&x)
        })?;
        assert_eq!(graph.to_graphviz().matches("label").count(), 2);
        stream.replay(&graph)?;
        assert_eq!(stream.download(&y)?, [9; LEN]);
        Ok(())
    });
}

#[test]
fn other_threads_do_not_spoil_the_drivers_own_capture() {
    // In a process that has met no foreign stream, since waiting for one must wait for the scope.
    on_device_in_child(|device| {
        let stream = device.stream()?;
        let (graph, ()) =
            stream.capture(|stream| stream.borrow_raw(|_| elsewhere(|| do_everything(&device, stream))))?;
        stream.replay(&graph).and_then(|()| stream.synchronize())
    });
}

#[test]
fn a_graph_belongs_to_one_device() {
    on_simulated_streams(SimulationOptions::new().devices(2), |_, [ours, theirs]| {
        let remote = filled(&theirs, 6)?;
        let (graph, copy) = ours.capture(|ours| {
            assert!(matches!(theirs.alloc::<u8>(1), Err(Error::WrongDevice { .. })));
            ours.alloc_copy(&remote)
        })?;
        assert!(matches!(theirs.replay(&graph), Err(Error::WrongDevice { .. })));
        ours.replay(&graph)?;
        assert_eq!(theirs.download(&copy)?, [6; LEN]);
        Ok(())
    });
}

#[test]
fn whichever_driver_call_fails_the_capture_fails_cleanly() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let (device, mut failures) = (&simulation.devices()[0], 0);
        let stream = device.stream()?;
        let work = |stream: &Stream| stream.borrow_raw(|_| filled(stream, 1)).and_then(|x| stream.alloc_copy(&x));
        loop {
            simulation.fail_call(device, DriverCall::BuildGraph, failures + 1)?;
            let Err(error) = stream.capture(work) else { break };
            assert!(matches!(error, Error::Driver { .. }), "{error}");
            assert_eq!(device.memory_stats().live_bytes, 0);
            failures += 1;
        }
        // Creating, two stretches of the scope, two nodes, and instantiating.
        assert_eq!(failures, 8);
        Ok(())
    });
}
