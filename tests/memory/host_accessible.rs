//! Memory that kernels and the CPU both address.

use tidegate::{
    Device, DeviceAddress, DriverCall, Error, HostAccessibleAllocator, HostAccessibleBackend, Result, Stream,
};

use crate::helpers::with_streams;
use crate::support::{KIB, LONG, MIB, MOMENT, on_device};

fn with_allocator(test: fn(HostAccessibleAllocator, Stream) -> Result<()>) {
    with_streams(move |device, [stream]| test(HostAccessibleAllocator::new(&device)?, stream));
}

#[test]
fn host_accessible_allocates_and_frees() {
    with_allocator(|allocator, stream| {
        let block = allocator.alloc_raw(KIB)?;
        let elsewhere = stream.upload(&[3u8; 16])?;

        assert!(allocator.free_raw(elsewhere.address()).unwrap_err().to_string().contains("not from this allocator"));
        assert_eq!(stream.download(&elsewhere)?, [3; 16]);
        assert!(allocator.host_ptr(block).is_some());
        allocator.free_raw(block)?;
        assert!(allocator.host_ptr(block).is_none());
        Ok(())
    });
}

#[test]
fn host_accessible_is_seen_by_both_sides() {
    with_streams(|device, [stream]| {
        let before = device.driver_calls();
        let mut shared = HostAccessibleAllocator::new(&device)?.alloc::<i32>(256)?;
        shared.write_at(0, &Vec::from_iter(0..256))?;
        assert_eq!(stream.verify_sequence(&shared, 0, 1)?.wait()?, None);

        stream.write_sequence(&mut shared, 256, -1)?;
        let mut seen = vec![0; 256];
        shared.read_at(0, &mut seen)?;
        assert_eq!(seen, Vec::from_iter((1..=256).rev()));
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::Copy), 0);
        Ok(())
    });
}

#[test]
fn host_pointer_follows_offsets() {
    with_allocator(|allocator, _| {
        let block = allocator.alloc::<u8>(KIB)?;
        let host = |offset| allocator.host_ptr(block.address().byte_add(offset)).map(|pointer| pointer.addr().get());
        let start = host(0).unwrap();
        assert_eq!([host(128), host(1023), host(1024)], [Some(start + 128), Some(start + 1023), None]);
        Ok(())
    });
}

#[test]
fn host_accessible_blocks_are_independent() {
    with_allocator(|allocator, _| {
        let mut blocks = (1..=10).map(|number| allocator.alloc::<u8>(64 * number)).collect::<Result<Vec<_>>>()?;
        for (number, block) in blocks.iter_mut().enumerate() {
            block.write_at(0, &vec![number as u8; block.len()])?;
        }
        for (number, block) in blocks.iter().enumerate() {
            let mut seen = vec![0xff; block.len()];
            block.read_at(0, &mut seen)?;
            assert_eq!(seen, vec![number as u8; 64 * (number + 1)]);
        }
        Ok(())
    });
}

#[test]
fn host_pointer_of_unknown_address_is_none() {
    with_allocator(|allocator, _| {
        let block = allocator.alloc::<u8>(100)?;
        let unknown = [0xdead_beef, 0, u64::MAX, block.address().get() + 100].map(DeviceAddress::new);
        assert_eq!(unknown.map(|address| allocator.host_ptr(address)), [None; 4]);
        Ok(())
    });
}

#[test]
fn interior_repeated_and_buffers_frees_are_reported_and_harmless() {
    with_allocator(|allocator, _| {
        let (raw, buffer) = (allocator.alloc_raw(KIB)?, allocator.alloc::<u8>(KIB)?);
        let refusal = |address| allocator.free_raw(address).unwrap_err().to_string();
        assert!(refusal(raw.byte_add(256)).contains("256 bytes into the block"));
        assert!(refusal(buffer.address()).contains("belongs to a buffer"));
        allocator.free_raw(raw)?;
        assert!(refusal(raw).contains("freed already"));

        let mut addresses = [allocator.alloc_raw(KIB)?, allocator.alloc_raw(KIB)?, buffer.address()];
        addresses.sort();
        assert!(addresses.windows(2).all(|pair| pair[0].byte_add(KIB) <= pair[1]));
        Ok(())
    });
}

#[test]
fn the_forms_that_never_wait_and_small_blocks_call_no_driver() {
    with_allocator(|allocator, stream| {
        let mut busy = allocator.alloc::<u32>(8)?;
        let mut idle = busy.split_off(4)?;
        let stall = stream.stall(LONG)?;
        stream.fill(&mut busy, 7)?;

        let (before, mut seen) = (stream.device().driver_calls(), [0; 4]);
        assert!(matches!(busy.try_read_at(0, &mut seen), Err(Error::NotReady)));
        assert!(matches!(busy.try_write_at(0, &[1]), Err(Error::NotReady)));
        idle.try_write_at(0, &[1, 2, 3, 4])?;
        assert!(matches!(idle.try_write_at(3, &[1, 2]), Err(Error::OutOfBounds { .. })));
        assert!(allocator.host_ptr(busy.address()).is_some());
        (0..100).try_for_each(|_| allocator.alloc::<u8>(KIB).map(drop))?;
        assert_eq!(stream.device().driver_calls().since(&before).total(), 0);

        assert!(matches!(busy.read_at_timeout(0, &mut seen, MOMENT), Err(Error::Timeout { .. })));
        stall.release();
        stream.synchronize()?;
        busy.try_read_at(0, &mut seen)?;
        assert_eq!(seen, [7; 4]);
        Ok(())
    });
}

#[test]
fn a_block_is_not_reused_while_a_kernel_may_write_it() {
    with_allocator(|allocator, stream| {
        let (mut first, stall) = (allocator.alloc::<u8>(KIB)?, stream.stall(LONG)?);
        stream.fill(&mut first, 1)?;
        let address = first.address();
        drop(first);
        let second = allocator.alloc::<u8>(KIB)?;
        assert_ne!(second.address(), address);
        stall.release();
        stream.synchronize()?;
        assert_eq!(allocator.alloc::<u8>(KIB)?.address(), address);
        Ok(())
    });
}

#[test]
fn the_one_allocator_ends_with_its_last_handle_or_buffer() {
    on_device(|device| {
        let before = device.driver_calls();
        let freed = || device.synchronize().map(|()| device.driver_calls().since(&before).of(DriverCall::Unpin));
        let open = || HostAccessibleAllocator::with_backend(&device, HostAccessibleBackend::MappedPinned);
        let buffer = open()?.alloc::<u8>(5 * MIB)?;
        assert!(open()?.host_ptr(buffer.address()).is_some());
        assert!(HostAccessibleAllocator::with_backend(&device, HostAccessibleBackend::GdrCopy).is_err());
        assert_eq!(freed()?, 0);
        drop(buffer);
        assert_eq!(freed()?, 1);
        Ok(())
    });
}

#[test]
fn on_the_simulator_the_two_addresses_differ_and_the_missing_back_end_has_a_reason() -> Result<()> {
    let allocator = HostAccessibleAllocator::new(&Device::simulated()?)?;
    let block = allocator.alloc_raw(8)?;
    assert_ne!(allocator.host_ptr(block).unwrap().addr().get() as u64, block.get());
    assert_eq!(allocator.backend(), HostAccessibleBackend::MappedPinned);
    assert!(matches!(allocator.passed_over(), [(HostAccessibleBackend::GdrCopy, Error::Unavailable { .. })]));
    Ok(())
}
