//! The progress of a pass through a model's layers.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tidegate::{ContextProgress, DriverCall, Error, Result, SimulationOptions, WaitMode};

use crate::helpers::on_streams;
use crate::support::{LONG, MOMENT, await_calls, await_waiter, eventually, on_simulation};

const LAYERS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
enum Party {
    Launcher,
    Compute,
    Receiver,
}

/// One thread computes each layer of a cache, and another copies it out. Only the progress orders them.
fn export_layers(slow: Option<Party>) {
    let compute_time = Duration::from_millis(slow.map_or(0, |slow| if slow == Party::Compute { 10 } else { 1 }));
    on_streams(move |device, [compute, transfer]| {
        let cache = compute.upload(&[-1i32; LAYERS])?;
        compute.synchronize()?;
        let (mut recorder, progress) = ContextProgress::pair(&device, LAYERS);

        thread::scope(|scope| {
            let receiver = scope.spawn(|| -> Result<()> {
                if slow == Some(Party::Receiver) {
                    progress.wait(LAYERS - 1)?;
                }
                for layer in 0..LAYERS {
                    progress.wait(layer)?;
                    // SAFETY: the layer's write has finished, and the download waits for the read.
                    let entry = transfer.download(&unsafe { cache.untracked() }.view(layer..=layer)?)?;
                    assert_eq!(entry, [layer as i32]);
                }
                Ok(())
            });
            for layer in 0..LAYERS {
                if slow == Some(Party::Launcher) {
                    await_waiter(&device);
                }
                // SAFETY: nobody reads this entry until the layer has been recorded.
                let mut cache = unsafe { cache.untracked() };
                compute.fake_attention(&mut cache.view_mut(layer..=layer)?, layer as i32, compute_time)?;
                recorder.record(layer, &compute)?;
            }
            receiver.join().unwrap()
        })
    });
}

#[test]
fn progress_with_no_delay() {
    export_layers(None);
}

#[test]
fn progress_with_slow_launcher() {
    export_layers(Some(Party::Launcher));
}

#[test]
fn progress_with_slow_compute() {
    export_layers(Some(Party::Compute));
}

#[test]
fn progress_with_slow_transfer() {
    export_layers(Some(Party::Receiver));
}

#[test]
fn exporting_a_layer_does_not_wait_for_later_ones() {
    on_streams(|device, [compute, transfer]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 40);
        let mut layers = compute.alloc::<u32>(40)?.into_chunks(1)?;
        let mut stalls = Vec::new();
        for (index, layer) in layers.iter_mut().enumerate() {
            if index == 0 || index == 4 {
                stalls.push(compute.stall(LONG)?);
            }
            compute.fill(layer, index as u32)?;
            recorder.record(index, &compute)?;
        }

        let before = device.driver_calls();
        progress.wait_on(3, &transfer)?;
        let exported = transfer.alloc_copy(&layers[3])?;
        let calls = device.driver_calls().since(&before);
        assert_eq!((calls.of(DriverCall::WaitEvent), calls.of(DriverCall::RecordEvent)), (1, 0));

        stalls.remove(0).release();
        assert_eq!(transfer.download(&exported)?, [3]);
        assert!(progress.query(3)? && !progress.query(4)?);
        Ok(())
    });
}

#[test]
fn threads_in_every_mode_wait_for_any_layer_repeatedly() {
    on_streams(|device, [stream]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 2);
        let (report, first_waits) = mpsc::channel();
        let waiters = [WaitMode::Spin, WaitMode::Sleep, WaitMode::SpinThenSleep].map(|mode| {
            let (progress, report) = (progress.clone(), report.clone());
            thread::spawn(move || {
                mode.set_for_this_thread();
                report.send(progress.wait_timeout(1, MOMENT)).unwrap();
                [1, 0, 1].into_iter().try_for_each(|layer| progress.wait(layer))
            })
        });
        recorder.record(0, &stream)?;
        let stall = stream.stall(LONG)?;
        recorder.record(1, &stream)?;

        assert!(first_waits.iter().take(waiters.len()).all(|wait| matches!(wait, Err(Error::Timeout { .. }))));
        await_calls(&device, DriverCall::QueryEvent, 3);
        assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
        stall.release();
        waiters.into_iter().try_for_each(|waiter| waiter.join().unwrap())
    });
}

#[test]
fn layers_are_recorded_in_order_and_once_each() {
    on_streams(|device, [stream]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 2);
        assert!(matches!(recorder.record(1, &stream), Err(Error::LayerOutOfOrder { layer: 1, expected: 0, .. })));
        recorder.record(0, &stream)?;
        assert!(matches!(recorder.record(0, &stream), Err(Error::LayerOutOfOrder { layer: 0, expected: 1, .. })));
        recorder.record(1, &stream)?;
        assert!(matches!(recorder.record(2, &stream), Err(Error::NoSuchLayer { layer: 2, layers: 2, .. })));
        assert!(matches!(progress.wait(2), Err(Error::NoSuchLayer { .. })));
        progress.wait(1)
    });
}

#[test]
fn waits_time_out_before_the_record_and_before_the_work() {
    on_streams(|device, [stream]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 1);
        assert!(matches!(progress.wait_timeout(0, MOMENT), Err(Error::Timeout { .. })));
        assert!(matches!(progress.wait_on_timeout(0, &stream, Duration::ZERO), Err(Error::Timeout { .. })));
        let stall = stream.stall(LONG)?;
        recorder.record(0, &stream)?;
        assert!(matches!(progress.wait_timeout(0, MOMENT), Err(Error::Timeout { .. })));
        stall.release();
        progress.wait_timeout(0, Duration::MAX)
    });
}

#[test]
fn a_warm_pass_creates_no_driver_object() {
    on_streams(|device, [stream]| {
        let pass = |layers| {
            let (mut recorder, progress) = ContextProgress::pair(&device, layers);
            for layer in 0..layers {
                stream.sleep(Duration::ZERO)?;
                recorder.record(layer, &stream)?;
            }
            progress.wait(layers - 1)
        };
        for layers in [3, 32] {
            pass(layers)?;
            let warm = device.driver_calls();
            pass(layers)?;
            assert_eq!(device.driver_calls().since(&warm).of(DriverCall::CreateEvent), 0);
        }
        Ok(())
    });
}

#[test]
fn a_fault_reaches_waiters_even_after_the_stream_has_been_dropped() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let (stream, (mut recorder, progress)) = (device.stream()?, ContextProgress::pair(device, 2));
        let _stall = stream.stall(LONG)?;
        recorder.record(0, &stream)?;
        simulation.raise_fault(device)?;
        drop(stream);
        eventually(|| device.driver_calls().of(DriverCall::DestroyStream) > 0);
        for outcome in [progress.wait(0), progress.wait(1), progress.query(1).map(drop)] {
            assert!(matches!(outcome, Err(Error::Fault { .. })), "{outcome:?}");
        }
        Ok(())
    });
}
