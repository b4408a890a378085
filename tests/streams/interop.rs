//! Living beside other libraries: their streams, their memory, their contexts and their calls.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{ptr, thread};

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use tidegate::{Buffer, Device, DeviceAddress, Error, RawStream, Result, SimulationOptions, Source, Stream};

use crate::helpers::elsewhere;
use crate::support::{LONG, MIB, MOMENT, alloc_from, on_device, on_device_in_child, on_simulation};

const LEN: usize = 4;

fn cudarc_stream(device: &Device) -> Arc<CudaStream> {
    assert!(!device.id().is_simulated(), "this test needs a GPU");
    CudaContext::new(device.id().ordinal() as usize).unwrap().new_stream().unwrap()
}

fn handle_of(stream: &CudaStream) -> RawStream {
    RawStream::from_ptr(stream.cu_stream().cast())
}

/// A stream made elsewhere, and what keeps it alive. On the simulated device, only tidegate can make one.
fn foreign_stream(device: &Device) -> Result<(RawStream, Box<dyn Any>)> {
    if device.id().is_simulated() {
        return device.stream().map(|stream| (stream.expose_raw(), Box::new(stream) as _));
    }
    let stream = cudarc_stream(device);
    Ok((handle_of(&stream), Box::new(stream)))
}

/// Stands in for another library: copies by handle and addresses alone, unseen by whoever has them.
///
/// # Safety
/// `stream` must be live, and ordered against all other work on the `LEN` words at each address.
unsafe fn foreign_copy(device: &Device, stream: RawStream, from: DeviceAddress, to: DeviceAddress) -> Result<()> {
    // SAFETY: the caller lends the stream and the words for this one copy.
    unsafe {
        let stream = device.adopt_stream(stream)?;
        stream.copy(&stream.adopt_memory::<u32>(from, LEN, ())?, &mut stream.adopt_memory(to, LEN, ())?)
    }
}

/// Copies `from` to `to` in a raw scope, and then calls `finish` inside it.
fn copy_in_scope(stream: &Stream, from: &Buffer<u32>, to: &mut Buffer<u32>, finish: impl FnOnce()) -> Result<()> {
    stream.borrow_raw(|scope| {
        // SAFETY: the scope orders its stream against the other work on both.
        unsafe { foreign_copy(stream.device(), scope.stream(), scope.read(from)?, scope.write(to)?) }?;
        finish();
        Ok(())
    })
}

/// Whether a download of `buffer` on a stream of its own has to wait longer than `timeout`.
fn is_held_up(device: &Device, buffer: &Buffer<u32>, timeout: Duration) -> Result<bool> {
    Ok(matches!(device.stream()?.download_timeout(buffer, timeout), Err(Error::Timeout { .. })))
}

#[test]
fn each_thread_and_each_device_has_its_own_current_stream() {
    on_device(|device| {
        let (stream, other_device) = (device.stream()?, Device::simulated()?);
        let _guard = stream.make_current();
        let on_other_thread = thread::scope(|scope| scope.spawn(|| device.current_stream()).join().unwrap());
        assert_eq!(on_other_thread, device.default_stream());
        assert_eq!(other_device.current_stream(), other_device.default_stream());
        assert_eq!(device.current_stream(), stream);
        Ok(())
    });
}

#[test]
fn the_current_stream_follows_its_guards_which_nest_and_can_be_dropped_out_of_order() {
    on_device(|device| {
        let (handle, _owner) = foreign_stream(&device)?;
        // SAFETY: its owner is dropped last.
        let streams = [device.stream()?, device.stream()?, unsafe { device.adopt_stream(handle) }?];
        let [outer, middle, inner] = streams.each_ref().map(Stream::make_current);
        drop(middle);
        assert_eq!(device.current_stream(), streams[2]);
        assert_eq!(device.current_stream().expose_raw(), handle);
        drop(inner);
        assert_eq!(device.current_stream(), streams[0]);
        drop(outer);
        assert_eq!(device.current_stream(), device.default_stream());
        Ok(())
    });
}

#[test]
fn work_on_an_adopted_stream_is_tracked_and_the_stream_is_left_alive() {
    on_device(|device| {
        let (handle, _owner) = foreign_stream(&device)?;
        for round in 0..2 {
            // SAFETY: its owner is dropped last.
            let adopted = unsafe { device.adopt_stream(handle) }?;
            let (mut buffer, stall) = (adopted.alloc(LEN)?, adopted.stall(LONG)?);
            adopted.fill(&mut buffer, round)?;
            drop(adopted);
            assert!(is_held_up(&device, &buffer, MOMENT)?);
            stall.release();
            assert_eq!(device.stream()?.download(&buffer)?, [round; LEN]);
            device.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn unseen_work_on_a_handle_that_was_handed_out_keeps_its_memory() {
    on_device(|device| {
        let (ours, other) = (device.stream()?, device.stream()?);
        let (from, to) = (ours.upload(&[7; LEN])?, ours.alloc::<u32>(LEN)?);
        let (address, handle) = (from.address(), ours.expose_raw());
        ours.synchronize()?;

        // SAFETY: `ours` is dropped after it.
        let theirs = unsafe { device.adopt_stream(handle) }?;
        let stall = theirs.stall(LONG)?;
        // SAFETY: both buffers are ready on this stream, and it is the one that allocated them.
        unsafe { foreign_copy(&device, handle, address, to.address()) }?;
        drop(from);
        assert!(!ours.query()?);
        assert_ne!(other.alloc_zeroed::<u32>(LEN)?.address(), address);
        stall.release();
        assert_eq!(ours.download(&to)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn the_handle_of_a_per_thread_default_stream_is_refused_and_the_legacy_one_is_ours() {
    on_device(|device| {
        // SAFETY: CUDA's special handles are always live.
        let adopt = |number| unsafe { device.adopt_stream(RawStream::from_ptr(ptr::without_provenance_mut(number))) };
        assert_eq!([adopt(0)?, adopt(1)?], [device.default_stream(), device.default_stream()]);
        assert!(adopt(2).unwrap_err().to_string().contains("per-thread default stream"));
        Ok(())
    });
}

#[test]
fn a_stream_or_a_borrow_from_another_device_is_refused() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let (here, there) = (simulation.devices()[0].stream()?, simulation.devices()[1].stream()?);
        // SAFETY: `there` is live.
        let adopted = unsafe { here.device().adopt_stream(there.expose_raw()) };
        assert!(matches!(adopted, Err(Error::InvalidArgument { .. })));
        let buffer = there.alloc::<u32>(LEN)?;
        assert!(matches!(here.borrow_raw(|scope| scope.read(&buffer)), Err(Error::WrongDevice { .. })));
        Ok(())
    });
}

#[test]
fn a_raw_scope_follows_earlier_writes_and_is_followed_by_later_ones() {
    on_device(|device| {
        let (before, borrower, after) = (device.stream()?, device.stream()?, device.stream()?);
        let (mut from, mut to) = (before.alloc(LEN)?, borrower.alloc(LEN)?);

        let stall = before.stall(LONG)?;
        before.fill(&mut from, 7)?;
        copy_in_scope(&borrower, &from, &mut to, || ())?;
        after.fill(&mut from, 9)?;
        assert!(is_held_up(&device, &to, MOMENT)?);
        stall.release();
        assert_eq!(after.download(&to)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn work_queued_before_a_panic_in_a_raw_scope_is_tracked() {
    on_device(|device| {
        let (borrower, after) = (device.stream()?, device.stream()?);
        let (mut from, mut to) = (borrower.upload(&[7; LEN])?, borrower.alloc_zeroed(LEN)?);
        borrower.synchronize()?;

        let stall = borrower.stall(LONG)?;
        let scope = || copy_in_scope(&borrower, &from, &mut to, || panic!("the other library gave up"));
        assert!(catch_unwind(AssertUnwindSafe(scope)).is_err());
        after.fill(&mut from, 9)?;
        assert!(is_held_up(&device, &to, MOMENT)?);
        stall.release();
        assert_eq!(after.download(&to)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn adopted_memory_keeps_its_owner_until_its_work_has_finished() {
    on_device(|device| {
        let (maker, reader) = (device.stream()?, device.stream()?);
        let (memory, (alive, owner)) = (maker.upload(&[7u32; LEN])?, mpsc::channel::<()>());
        // SAFETY: the owner has the memory, which is ready on `maker`, and never uses it.
        let adopted = unsafe { maker.adopt_memory::<u32>(memory.address(), LEN, (memory, alive)) }?;

        let stall = reader.stall(LONG)?;
        let copy = reader.alloc_copy(&adopted)?;
        drop(adopted);
        assert_eq!(owner.recv_timeout(MOMENT), Err(RecvTimeoutError::Timeout));
        stall.release();
        assert_eq!(owner.recv_timeout(LONG), Err(RecvTimeoutError::Disconnected));
        assert_eq!(reader.download(&copy)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn misaligned_memory_is_not_adopted() {
    on_device(|device| {
        let stream = device.stream()?;
        let memory = stream.alloc::<u32>(LEN)?;
        // SAFETY: the owner has the memory, and never uses it.
        let outcome = unsafe { stream.adopt_memory::<u32>(memory.address().byte_add(1), 1, memory) };
        assert!(matches!(outcome, Err(Error::InvalidArgument { .. })));
        Ok(())
    });
}

#[test]
fn a_stream_that_is_vouched_for_waits_for_no_other() {
    on_device(|device| {
        let ((handle, _owner), stalled) = (foreign_stream(&device)?, device.stream()?);
        // SAFETY: its owner is dropped last, and the promise ends before that.
        let written = || unsafe { device.with_foreign_stream(handle, |stream| stream.alloc_zeroed::<u32>(LEN)) };
        assert!(!is_held_up(&device, &written()?, LONG)?);
        let _stall = stalled.stall(LONG)?;

        // SAFETY: as above.
        unsafe { device.vouch_for_stream(handle) }?;
        assert!(!is_held_up(&device, &written()?, LONG / 3)?);
        // SAFETY: as above.
        unsafe { device.withdraw_stream(handle) }?;
        assert!(is_held_up(&device, &written()?, MOMENT)?);
        // SAFETY: it is refused.
        assert!(unsafe { device.vouch_for_stream(RawStream::from_ptr(2 as _)) }.is_err());
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_with_no_context_has_ours_inside_a_raw_scope() {
    on_device(|device| {
        assert!(!device.id().is_simulated(), "this test needs a GPU");
        let (stream, has_context) = (device.stream()?, || result::ctx::get_current().unwrap().is_some());
        let on_a_new_thread = || {
            assert!(!has_context() && stream.borrow_raw(|_| Ok::<_, Error>(has_context()))? && !has_context());
            // To CUDA's runtime, no context means device 0.
            stream.alloc_zeroed::<u8>(1).map(|_| assert_eq!(has_context(), device.id().ordinal() == 0))
        };
        thread::scope(|scope| scope.spawn(on_a_new_thread).join().unwrap())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn another_librarys_current_context_is_left_as_it_was() {
    on_device(|device| {
        assert!(!device.id().is_simulated(), "this test needs a GPU");
        let theirs = CudaContext::new_non_primary(device.id().ordinal() as usize, 0).unwrap();
        let their_stream = theirs.new_stream().unwrap();
        let is_theirs = || result::ctx::get_current().unwrap() == Some(theirs.cu_ctx());
        assert!(is_theirs());

        let stream = device.stream()?;
        let mut buffer = stream.alloc::<u32>(MIB)?;
        assert!(is_theirs());
        stream.fill(&mut buffer, 7)?;
        assert!(is_theirs());
        assert_eq!(stream.download(&buffer.view(..LEN)?)?, [7; LEN]);
        // SAFETY: the stream is live.
        let refusal = unsafe { device.adopt_stream(handle_of(&their_stream)) }.unwrap_err();
        assert!(refusal.to_string().contains("primary context"), "{refusal}");
        drop((buffer, stream));
        device.synchronize()?;
        assert!(is_theirs());
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_that_was_adopted_before_its_capture_is_captured_behind_its_earlier_work() {
    on_device_in_child(|device| {
        let (theirs, ours) = (cudarc_stream(&device), device.stream()?);
        // SAFETY: `theirs` is dropped last.
        let adopted = unsafe { device.adopt_stream(handle_of(&theirs)) }?;
        let memory = ours.alloc::<u8>(LEN)?;
        // SAFETY: the owner has the memory, which is idle, and the one replay is on the buffer's own stream.
        let mut buffer = unsafe { adopted.adopt_memory::<u8>(memory.address(), LEN, memory) }?;
        adopted.fill(&mut buffer, 1)?;

        theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let outcome = adopted.fill(&mut buffer.view_mut(1..)?, 7);
        let graph = theirs.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
        outcome?;
        assert_eq!(adopted.download(&buffer)?, [1; LEN]);
        graph.launch().unwrap();
        assert_eq!(adopted.download(&buffer)?, [1, 7, 7, 7]);
        Ok(())
    });
}

#[test]
fn a_per_thread_default_stream_is_tracked_and_takes_only_its_own_threads_work() {
    on_device_in_child(|device| {
        let (stream, other) = (device.per_thread_default_stream()?, device.stream()?);
        assert!(
            stream == device.per_thread_default_stream()?
                && stream != elsewhere(|| device.per_thread_default_stream())?
        );
        let (mut buffer, stall) = (other.alloc::<u32>(LEN)?, stream.stall(LONG)?);
        stream.fill(&mut buffer, 7)?;
        assert!(is_held_up(&device, &buffer, MOMENT)? && elsewhere(|| is_held_up(&device, &buffer, MOMENT))?);
        let refusal = elsewhere(|| stream.fill(&mut buffer, 9)).unwrap_err();
        assert!(refusal.to_string().contains("only on its own thread"), "{refusal}");
        stall.release();
        assert_eq!(stream.download(&buffer)?, [7; LEN]);
        assert!(alloc_from(&stream, Source::DriverPool, 1).is_err());

        // Its work outlives its thread, and can then be waited for by itself.
        elsewhere(|| {
            let stream = device.per_thread_default_stream()?;
            stream.sleep(MOMENT).and_then(|()| stream.write_sequence(&mut buffer, 1, 1))
        })?;
        let _stall = device.stream()?.stall(LONG)?;
        assert_eq!(other.download_timeout(&buffer, LONG / 3)?, [1, 2, 3, 4]);
        Ok(())
    });
}

#[test]
fn borrowed_memory_is_tracked_on_every_stream_and_given_back_to_its_own_even_after_a_panic() {
    on_device(|device| {
        let (theirs, other) = (device.stream()?, device.stream()?);
        let mut memory = theirs.alloc::<u32>(LEN)?;
        let address = memory.address();
        for value in [7, 8] {
            theirs.sleep(MOMENT)?;
            theirs.fill(&mut memory, 1)?;
            let borrow = || {
                theirs.borrow_memory(|scope| -> Result<()> {
                    // SAFETY: the buffer is used only on `theirs`, and not inside the scope.
                    let mut view = unsafe { scope.write::<u32>(address, LEN) }?;
                    other.sleep(MOMENT)?;
                    other.fill(&mut view.view_mut(1..)?, value)?;
                    let captured = other.capture(|stream| stream.fill(&mut view, 0));
                    assert!(matches!(captured, Err(Error::ForeignGraph { .. })), "{captured:?}");
                    if value == 8 { resume_unwind(Box::new(())) } else { Ok(()) }
                })
            };
            assert_eq!(catch_unwind(AssertUnwindSafe(borrow)).is_ok_and(|outcome| outcome.is_ok()), value == 7);
            assert_eq!(theirs.download(&memory)?, [1, value, value, value]);
        }
        Ok(())
    });
}
