//! An awaited download gives the values as they were at its call, and pins a bounded amount however many are pending.

use std::sync::Arc;
use std::thread;

use tidegate::{Buffer, CapturedGraph, Device, DriverCall, Result, SimulationOptions, Stream};

use crate::helpers::{on_simulated_streams, on_streams};
use crate::support::futures::{Wakes, begun, block_on, poll};
use crate::support::{KIB, LONG, MIB, MOMENT, eventually, on_device, on_simulation};

/// Awaits one after another.
fn all<T>(downloads: impl IntoIterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    downloads.into_iter().map(block_on).collect()
}

/// A buffer that counts up from 0, and a graph that overwrites it.
fn numbers_and_graph(stream: &Stream, len: usize) -> Result<(Buffer<u32>, CapturedGraph)> {
    let mut numbers = stream.upload(&Vec::from_iter(0..len as u32))?;
    let (graph, ()) = stream.capture(|stream| stream.fill(&mut numbers, u32::MAX))?;
    Ok((numbers, graph))
}

fn counts_up(numbers: Vec<u32>, len: usize) -> bool {
    numbers.into_iter().eq(0..len as u32)
}

#[test]
fn pending_downloads_of_one_token_pin_no_more_under_a_limit_than_without() {
    on_streams(|device, [stream]| {
        let pool = device.pinned_pool();
        let (token, own) = (stream.upload(&[7u32])?, pool.stats().own_bytes);
        let pinned = |limit| -> Result<usize> {
            pool.release();
            device.synchronize().and_then(|()| pool.set_limit(limit))?;
            let downloads: Vec<_> = (0..2000).map(|_| stream.download_async(&token)).collect();
            assert_eq!(all(downloads)?, [[7]; 2000]);
            Ok(pool.stats().held_bytes + pool.stats().own_bytes - own)
        };
        let (free, limited) = (pinned(None)?, pinned(Some(MIB))?);
        assert!(limited <= free.min(MIB + 512 * KIB), "{free} bytes with no limit, and {limited} under one of 1 MiB");
        Ok(())
    });
}

#[test]
fn with_nothing_set_pending_and_cancelled_downloads_pin_a_share_of_the_hosts_memory() {
    on_simulated_streams(SimulationOptions::new().host_memory(256 * MIB), |simulation, [stream]| {
        let pool = simulation.devices()[0].pinned_pool();
        let (numbers, stall) = (stream.upload(&Vec::from_iter(0..MIB as u32 / 4))?, stream.stall(LONG)?);
        (0..100).for_each(|_| drop(stream.download_async(&numbers)));
        let downloads: Vec<_> = (0..100).map(|_| stream.download_async(&numbers)).collect();
        stall.release();
        assert!(all(downloads.into_iter().rev())?.into_iter().all(|back| counts_up(back, MIB / 4)));
        assert!(pool.stats().peak_held_bytes <= 20 * MIB, "{pool:?}");
        Ok(())
    });
}

#[test]
fn a_replay_changes_no_download_that_was_called_before_it_whatever_room_there_is() {
    const LEN: usize = 3 * MIB;
    let limits = [(None, None), (None, Some(4 * LEN)), (Some(MIB), None), (Some(0), Some(4 * LEN))];
    for (pinned_limit, device_limit) in limits {
        on_streams(move |device, [stream, other]| {
            let (numbers, graph) = numbers_and_graph(&stream, LEN)?;
            device.pinned_pool().set_limit(pinned_limit).and_then(|()| device.set_memory_limit(device_limit))?;
            device.synchronize().map(|()| device.reset_peaks())?;
            let download = stream.download_async(&numbers);
            other.replay(&graph).and_then(|()| other.synchronize())?;
            assert!(counts_up(block_on(download)?, LEN), "{pinned_limit:?}, {device_limit:?}");
            assert_eq!(device.memory_stats().live_bytes, 4 * LEN);
            assert!(pinned_limit.is_none_or(|limit| device.pinned_pool().stats().peak_held_bytes <= limit));
            Ok(())
        });
    }
}

#[test]
fn the_call_does_not_wait_if_either_memory_can_keep_a_copy_or_no_graph_writes_the_buffer() {
    const LEN: usize = 3 * MIB;
    for (has_pinned, has_device) in [(true, false), (false, true), (false, false)] {
        on_streams(move |device, [stream]| {
            let (numbers, graph) = numbers_and_graph(&stream, LEN)?;
            let graph = (has_pinned || has_device).then_some(graph);
            let stall = stream.stall(LONG)?;
            device.pinned_pool().set_limit((!has_pinned).then_some(MIB))?;
            device.set_memory_limit((!has_device).then_some(4 * LEN))?;

            let download = begun(stream.download_async(&numbers), &Arc::default());
            graph.iter().try_for_each(|graph| stream.replay(graph))?;
            assert!(!stream.query()?);
            stall.release();
            assert!(counts_up(block_on(download)?, LEN));
            Ok(())
        });
    }
}

#[test]
fn later_work_on_its_stream_delays_no_part_of_a_download() {
    on_streams(|device, [stream]| {
        let len = 3 * MIB;
        let mut numbers = stream.upload(&Vec::from_iter(0..len as u32 + 1))?;
        let (front, mut back) = numbers.view_mut(..)?.split_at(len)?;
        for limit in [None, Some(64 * KIB)] {
            device.pinned_pool().set_limit(limit).and_then(|()| device.synchronize())?;
            let download = stream.download_async(&front);
            let _stall = stream.stall(LONG)?;
            stream.fill(&mut back, 0)?;
            assert!(counts_up(block_on(download)?, len) && !stream.query()?);
        }
        Ok(())
    });
}

#[test]
fn downloads_that_are_stalled_or_never_polled_again_hold_up_no_other() {
    on_streams(|device, [stalled, other]| {
        let len = MIB / 4;
        let (numbers, wakes) = (other.upload(&Vec::from_iter(0..len as u32))?, Arc::default());
        let _stall = stalled.stall(LONG)?;
        device.pinned_pool().set_limit(Some(device.pinned_pool().stats().in_use_bytes))?;
        other.synchronize()?;
        let pending = |stream| Vec::from_iter((0..20).map(|_| begun(Stream::download_async(stream, &numbers), &wakes)));
        let _idle = (pending(&stalled), pending(&other));

        assert!(counts_up(block_on(other.download_async(&numbers))?, len));
        assert!(counts_up(other.download(&numbers)?, len) && !stalled.query()?);
        Ok(())
    });
}

#[test]
fn downloads_of_one_token_between_replays_each_keep_their_own_value() {
    on_streams(|device, [stream]| {
        let pool = device.pinned_pool();
        let (mut token, mut next) = (stream.upload(&[0u32])?, stream.alloc(1)?);
        let (step, ()) = stream.capture(|stream| stream.copy(&next, &mut token))?;
        for limit in [None, Some(0)] {
            pool.set_total_cap(0);
            pool.set_limit(limit)?;
            let mut downloads = Vec::new();
            for value in 1..4 {
                stream.upload_into(&[value], &mut next).and_then(|()| stream.replay(&step))?;
                downloads.push(stream.download_async(&token));
            }
            assert_eq!(all(downloads.into_iter().rev())?, [[3], [2], [1]]);
        }
        Ok(())
    });
}

#[test]
fn a_buffer_can_be_written_and_freed_after_its_download_is_dropped_or_forgotten_at_any_point() {
    let cases = [None, Some(0)].into_iter().flat_map(|limit| (1..8).map(move |polls| (limit, polls)));
    let write_and_free = |device: &Device, (limit, polls), is_forgotten| {
        device.pinned_pool().set_limit(limit)?;
        let (stream, wakes) = (device.stream()?, Arc::<Wakes>::default());
        let mut numbers = stream.alloc_zeroed::<u8>(13 * MIB)?;
        let mut download = Box::pin(stream.download_async(&numbers));
        for poll_number in 1..=polls {
            let before = wakes.count();
            if poll(&mut download, &wakes)?.is_ready() || is_forgotten && poll_number == polls {
                break;
            }
            eventually(|| wakes.count() > before);
        }
        if is_forgotten {
            std::mem::forget(download);
        } else {
            drop(download);
            stream.fill(&mut numbers, 1)?;
        }
        // A read that is still open must be found through whichever part had it.
        let back = (polls % 2 == 0).then(|| numbers.split_off(MIB)).transpose()?;
        drop((numbers, back));
        let freed = device.driver_calls();
        thread::sleep(MOMENT / 10);
        device.synchronize().and_then(|()| device.trim())?;
        assert_eq!(device.driver_calls().since(&freed).of(DriverCall::Copy), 0, "freed memory was read");
        assert_eq!(device.memory_stats().held_bytes, 0);
        Ok(())
    };
    for case in cases {
        on_device(move |device| write_and_free(&device, case, false));
        // A forgotten future leaks its pinned chunk, which a card's other tests would see.
        on_simulation(SimulationOptions::new(), move |simulation| write_and_free(&simulation.devices()[0], case, true));
    }
}
