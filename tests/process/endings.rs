//! Faults, exits and forks.

use std::cell::RefCell;
use std::sync::mpsc;
use std::thread;

use tidegate::{
    Buffer, ContextProgress, CpuGpuEvent, Device, DeviceAddress, DriverCall, Error, HostAccessibleAllocator, Result,
    Role, Simulation, SimulationOptions, Stream, WorkBeside,
};

use crate::support::{LONG, MIB, await_calls, await_waiter, on_device_in_child, rerun_in_child};

/// The race checker would refuse a kernel that faults rather than let it run.
fn without_race_checker(chosen: Device) -> Result<Device> {
    let simulation = Simulation::new(SimulationOptions::new().race_checker(false))?;
    Ok(if chosen.id().is_simulated() { simulation.devices()[0].clone() } else { chosen })
}

/// Queues a kernel that writes to memory which is not there. Dropping the buffer polls the stream.
fn queue_a_fault(stream: &Stream) -> Result<Buffer<u8>> {
    // SAFETY: none. The address is never mapped, so the device faults and nothing is overwritten.
    let mut nowhere = unsafe { stream.adopt_memory::<u8>(DeviceAddress::new(1 << 12), 256, ()) }?;
    stream.fill(&mut nowhere, 1).map(|()| nowhere)
}

#[test]
fn a_deliberate_fault_reaches_every_waiter_and_no_drop_panics() {
    on_device_in_child(|chosen| {
        let device = without_race_checker(chosen)?;
        let (stream, other, beside) = (device.stream()?, device.stream()?, WorkBeside::new());
        let ((_recorder, mut event), (mut layers, progress)) =
            (CpuGpuEvent::pair(&device), ContextProgress::pair(&device, 2));
        device.set_memory_limit(Some(8 * MIB))?;
        let (_memory, _pinned) = (stream.alloc::<u8>(8 * MIB)?, device.alloc_pinned::<u8>(MIB)?);
        let (_main_pass, side_work) = (beside.declare(Role::Main), beside.declare(Role::Side));

        let stall = stream.stall(LONG)?;
        queue_a_fault(&stream)?;
        layers.record(0, &stream)?;
        thread::scope(|scope| {
            let for_event = scope.spawn(|| event.wait(&other));
            await_waiter(&device);
            let for_work = scope.spawn(|| progress.wait(0));
            await_calls(&device, DriverCall::QueryEvent, 1);
            let for_record = scope.spawn(|| progress.wait(1));
            await_waiter(&device);
            let for_memory = scope.spawn(|| side_work.run(|| other.alloc::<u8>(MIB).map(drop)));
            // A wait for memory checks the device many times for each check of the others.
            await_calls(&device, DriverCall::Other, 50);
            let waiters = [for_event, for_work, for_record, for_memory];
            assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
            stall.release();
            for outcome in waiters.map(|waiter| waiter.join().unwrap()) {
                assert!(matches!(outcome, Err(Error::Fault { .. })), "{outcome:?}");
            }
        });
        assert!(matches!(device.synchronize(), Err(Error::Fault { .. })));
        Ok(())
    });
}

#[test]
fn a_deliberate_fault_reaches_a_waiter_although_nobody_polls_the_stream() {
    on_device_in_child(|chosen| {
        let device = without_race_checker(chosen)?;
        let (stream, (_recorder, progress)) = (device.stream()?, ContextProgress::pair(&device, 1));
        let _kept = queue_a_fault(&stream)?;
        assert!(matches!(progress.wait_timeout(0, LONG), Err(Error::Fault { .. })));
        Ok(())
    });
}

#[test]
fn exiting_with_busy_threads_and_buffers_in_thread_locals_is_silent() -> Result<()> {
    thread_local!(static KEPT: RefCell<Option<Buffer<u8>>> = const { RefCell::new(None) });
    if let Some(child) = rerun_in_child() {
        assert!(child.status.success() && child.stderr.is_empty(), "{child:?}");
        return Ok(());
    }
    let (device, (busy, are_busy)) = (Device::from_env()?, mpsc::channel());
    for _ in 0..4 {
        let (device, busy) = (device.clone(), busy.clone());
        thread::spawn(move || {
            let stream = device.thread_stream().unwrap();
            loop {
                KEPT.set(Some(stream.upload(&[1; 1000]).unwrap()));
                stream.synchronize().unwrap();
                device.trim().unwrap();
                _ = busy.send(());
            }
        });
    }
    are_busy.iter().nth(100);
    KEPT.set(Some(device.thread_stream()?.alloc_zeroed(MIB)?));
    std::process::exit(0)
}

#[test]
fn a_forked_child_gets_an_error_that_names_fork() {
    on_device_in_child(|device| {
        let stream = device.stream()?;
        let (mut buffer, pinned) = (stream.alloc::<u8>(1000)?, device.alloc_pinned::<u8>(1000)?);
        let allocator = HostAccessibleAllocator::new(&device)?;
        let shared = allocator.alloc::<u8>(1)?;
        let ((mut recorder, mut event), (mut layers, progress)) =
            (CpuGpuEvent::pair(&device), ContextProgress::pair(&device, 1));
        layers.record(0, &stream).and_then(|()| progress.wait(0))?;
        let stall = stream.stall(LONG)?;
        // SAFETY: the child makes only calls that fail early, and leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcomes = [
                stream.alloc::<u8>(1000).map(drop),
                device.alloc_pinned::<u8>(1000).map(drop),
                device.stream().map(drop),
                stream.fill(&mut buffer, 1),
                stream.synchronize(),
                pinned.read().map(drop),
                shared.read_at(0, &mut [0]),
                recorder.record(&stream),
                event.wait(&stream),
                progress.wait(0),
            ];
            let has_pointer = allocator.host_ptr(shared.address()).is_some();
            drop((buffer, pinned, shared, recorder, event, layers, progress, stall, stream));
            let all_named =
                outcomes.iter().all(|outcome| outcome.as_ref().is_err_and(|error| error.to_string().contains("fork")));
            // SAFETY: it ends the process at once.
            unsafe { libc::_exit(i32::from(has_pointer || !all_named)) }
        }
        let mut status = -1;
        // SAFETY: the pointer is to a local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        stall.release();
        stream.fill(&mut buffer, 1).and_then(|()| stream.synchronize())
    });
}
