//! Pinned host memory and its pool.

use std::time::Duration;

use tidegate::{DriverCall, Error, PinnedVec, Source};

use crate::helpers::{in_parallel, with_streams};
use crate::support::{LONG, MIB, MOMENT, alloc_from, on_device, on_device_in_child};

#[test]
fn pinned_buffer_is_reused_by_the_next_engine() {
    on_device(|device| {
        let pool = device.pinned_pool();
        let address = device.alloc_pinned::<f32>(1000)?.read()?.as_ptr();
        let mut vector = PinnedVec::new(&device);
        vector.resize(1020, 0.0f32)?;
        assert_eq!(vector.read()?.as_ptr(), address);
        drop(vector);

        let mut oversize = device.alloc_pinned::<u8>(pool.stats().buffer_cap_bytes + 1)?;
        *oversize.write()?.last_mut().unwrap() = 9;
        assert_eq!(oversize.read()?.last(), Some(&9));
        drop(oversize);
        assert_eq!((pool.release(), pool.release()), (4096, 0));
        Ok(())
    });
}

#[test]
fn the_caps_bound_what_is_kept_and_the_rest_is_unpinned() {
    on_device(|device| {
        let (pool, before) = (device.pinned_pool(), device.driver_calls());
        pool.set_total_cap(3 * MIB);
        drop((0..5).map(|_| device.alloc_pinned::<u8>(MIB)).collect::<Result<Vec<_>, _>>()?);
        assert_eq!(pool.stats().kept_bytes, 3 * MIB);
        pool.set_total_cap(2 * MIB);
        assert_eq!(pool.stats().kept_bytes, 2 * MIB);
        pool.set_buffer_cap(MIB - 1);
        assert_eq!(pool.stats().kept_bytes, 0);

        device.synchronize()?;
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::Unpin), 5);
        Ok(())
    });
}

#[test]
fn an_upload_gets_the_first_bytes_whatever_then_happens_to_its_source() {
    with_streams(|device, [stream]| {
        let source = || -> Result<_, Error> {
            let mut pinned = device.alloc_pinned::<u8>(1000)?;
            pinned.write()?.fill(1);
            Ok(pinned)
        };
        let (mut changed, dropped, in_place, mut plain) =
            (source()?, source()?, device.pin(vec![1u8; 1000])?, vec![1u8; 1000]);
        let stall = stream.stall(LONG)?;
        let copies = [
            stream.alloc_copy(&changed)?,
            stream.alloc_copy(&dropped)?,
            stream.alloc_copy(&in_place)?,
            stream.upload(&plain)?,
        ];

        assert!(matches!(changed.write_timeout(MOMENT), Err(Error::Timeout { .. })));
        assert_eq!(changed.read_timeout(Duration::ZERO)?, [1; 1000], "reads do not wait for reads");
        plain.fill(2);
        drop(dropped);
        for _ in 0..3 {
            device.alloc_pinned::<u8>(1000)?.write()?.fill(2);
        }
        drop(in_place);
        let _perhaps_at_the_same_address = vec![2u8; 1000];

        stall.release();
        changed.write()?.fill(2);
        copies.iter().try_for_each(|copy| stream.download(copy).map(|bytes| assert_eq!(bytes, [1; 1000])))
    });
}

#[test]
fn forgetting_the_source_of_an_upload_is_harmless() {
    on_device_in_child(|device| {
        let (stream, source) = (device.stream()?, device.pin(vec![1u8; 1000])?);
        let stall = stream.stall(LONG)?;
        let copy = stream.alloc_copy(&source)?;
        std::mem::forget(source);
        stall.release();
        assert_eq!(stream.download(&copy)?, [1; 1000]);
        Ok(())
    });
}

#[test]
fn write_combined_memory_is_never_handed_out_as_ordinary() {
    on_device(|device| {
        let combined = device.alloc_pinned_write_combined::<u8>(MIB)?.address();
        assert_ne!(device.alloc_pinned::<u8>(MIB)?.address(), combined);
        assert_eq!(device.alloc_pinned_write_combined::<u8>(MIB)?.address(), combined);
        Ok(())
    });
}

#[test]
fn small_vectors_that_share_a_page_can_each_be_pinned_in_place() {
    with_streams(|device, [stream]| {
        let vectors: Vec<_> = (0..8).map(|number| vec![number; 4]).collect();
        let addresses: Vec<_> = vectors.iter().map(|vector| vector.as_ptr()).collect();
        let pinned = vectors.into_iter().map(|vector| device.pin(vector)).collect::<Result<Vec<_>, _>>()?;
        for (number, buffer) in pinned.into_iter().enumerate() {
            assert_eq!(buffer.read()?.as_ptr(), addresses[number]);
            assert_eq!(stream.download(&stream.alloc_copy(&buffer)?)?, [number as u32; 4]);
            drop(buffer);
            device.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn a_vector_grows_while_a_copy_still_reads_its_old_memory() {
    with_streams(|device, [stream]| {
        let mut vector = PinnedVec::new(&device);
        (0..1024u32).try_for_each(|number| vector.push(number))?;
        assert_eq!(vector.capacity(), 1024);
        let stall = stream.stall(LONG)?;
        let copy = stream.alloc_copy(&vector)?;

        vector.extend_from_slice(&[1024, 1025])?;
        vector.write()?[0] = 99;
        stall.release();
        assert_eq!(stream.verify_sequence(&copy, 0, 1)?.wait()?, None);
        assert_eq!(vector.read()?[1023..], [1023, 1024, 1025]);
        vector.clear();
        assert!(vector.is_empty() && vector.capacity() >= 1026);
        Ok(())
    });
}

#[test]
fn frees_that_wait_for_the_device_block_no_thread() {
    with_streams(|device, [stalled, other]| {
        device.pinned_pool().set_buffer_cap(MIB);
        let plain = alloc_from(&other, Source::Plain, 4 * MIB)?;
        let oversize = device.alloc_pinned::<u8>(4 * MIB)?;
        drop((other.alloc::<u8>(1000)?, device.alloc_pinned::<u8>(MIB)?));
        // A drop or an allocation that waited for the device would return only at the stall's bound.
        let (start, stall) = (std::time::Instant::now(), stalled.stall(LONG)?);

        drop((plain, oversize));
        in_parallel([&other], |other| other.alloc::<u8>(1000).and(device.alloc_pinned::<u8>(MIB)))?;
        assert!(start.elapsed() < LONG);
        assert_eq!(device.memory_stats().pending_bytes, 4 * MIB);
        stall.release();
        device.synchronize()?;
        assert_eq!(device.memory_stats().pending_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_copy_between_pinned_buffers_does_not_hold_the_host() {
    with_streams(|device, [stream]| {
        let bytes = Vec::from_iter(0..=255u8);
        let (from, mut to) = (device.pin(bytes.clone())?, device.alloc_pinned::<u8>(256)?);
        for (source, target) in [(3..203, 19..219), (1..101, 2..102)] {
            let stall = stream.stall(LONG)?;
            stream.copy(&from.view(source.clone())?, &mut to.view_mut(target.clone())?)?;
            assert!(!stream.query()?);
            stall.release();
            assert_eq!(to.read()?[target], bytes[source]);
        }
        Ok(())
    });
}
