//! Many threads for a long time. `TIDEGATE_SOAK_SECONDS` sets how long; the default is one second.

use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use tidegate::{
    AllocOptions, Buffer, ContextProgress, Device, DriverCall, HostAccessibleAllocator, Result, Source, Stream,
};

use crate::support::{MIB, on_device_in_child};

const THREADS: u64 = 16;

/// A buffer that holds the sequence which starts at its tag.
type Tagged = (Buffer<u32>, u32);

/// Makes, passes on and checks buffers until `end`. Returns how many it checked.
fn work(device: &Device, shared: &[Stream], exchange: &Mutex<Vec<Tagged>>, seed: u64, end: Instant) -> Result<u64> {
    let (mut random, mut own, mut checked) = (fastrand::Rng::with_seed(seed), device.stream()?, 0);
    let host_accessible = HostAccessibleAllocator::new(device)?;
    while Instant::now() < end || checked == 0 {
        let stream = if random.bool() { &own } else { &shared[random.usize(..shared.len())] };
        let source = match random.u32(..100) {
            0 => Source::Plain,
            1..10 => Source::DriverPool,
            _ => Source::Caching,
        };
        let (len, tag) = (1 + (random.usize(..MIB) >> random.u32(..16)), random.u32(..));
        let mut made = stream.alloc_with::<u32>(len, AllocOptions::new().source(source))?;
        stream.sleep(Duration::from_micros(random.u64(..30)))?;
        stream.write_sequence(&mut made, tag, 1)?;

        // What comes back is usually another thread's, with its work still in flight.
        let (buffer, tag) = {
            let mut exchange = exchange.lock().unwrap();
            exchange.push((made, tag));
            let chosen = random.usize(..exchange.len());
            if exchange.len() < 32 { continue } else { exchange.swap_remove(chosen) }
        };
        let (mut recorder, progress) = ContextProgress::pair(device, 1);
        let (mut pinned, mut head) = (device.alloc_pinned::<u32>(buffer.len())?, host_accessible.alloc::<u32>(1)?);
        let check = own.verify_sequence(&buffer, tag, 1)?;
        own.copy(&buffer, &mut pinned)?;
        own.copy(&buffer.view(..1)?, &mut head)?;
        recorder.record(0, &own)?;
        drop(buffer);

        progress.wait(0)?;
        let mut first = [0];
        head.try_read_at(0, &mut first)?;
        assert_eq!((check.wait()?, first), (None, [tag]));
        assert_eq!(pinned.read()?.last(), Some(&tag.wrapping_add(pinned.len() as u32 - 1)));
        checked += 1;
        match random.u32(..200) {
            0 => own = device.stream()?,
            1 => _ = device.trim()?,
            _ => {}
        }
    }
    Ok(checked)
}

fn soak(device: &Device, duration: Duration) -> Result<u64> {
    let (shared, exchange, end) =
        ([device.stream()?, device.stream()?, device.default_stream()], Mutex::default(), Instant::now() + duration);
    let (shared, exchange) = (&shared, &exchange);
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..THREADS).map(|seed| scope.spawn(move || work(device, shared, exchange, seed, end))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// The driver keeps card memory for the most streams and events that it has ever had at once. How many
/// the soak has at once varies, so this shows it more of them first.
fn stretch_the_driver(device: &Device) -> Result<()> {
    let streams = (0..512).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
    let mut events = Vec::new();
    for stream in streams.iter().cycle().take(8192) {
        stream.sleep(Duration::ZERO)?;
        events.push(stream.record_event()?);
    }
    device.synchronize()
}

/// The card's free memory, and the streams, events, pinned allocations and bytes that tidegate has.
fn resources(device: &Device) -> Result<(usize, [u64; 3], usize)> {
    device.pinned_pool().release();
    device.synchronize()?;
    device.trim()?;
    let calls = device.driver_calls();
    use DriverCall::{CreateEvent, CreateStream, DestroyEvent, DestroyStream, Pin, Unpin};
    let alive = [(CreateStream, DestroyStream), (CreateEvent, DestroyEvent), (Pin, Unpin)]
        .map(|(made, ended)| calls.of(made) - calls.of(ended));
    Ok((device.free_memory()?, alive, device.memory_stats().held_bytes))
}

#[test]
fn sixteen_threads_verify_all_their_data_and_leave_nothing_behind() {
    let seconds = env::var("TIDEGATE_SOAK_SECONDS").map_or(1, |seconds| seconds.parse().unwrap());
    crate::support::extend_deadline(Duration::from_secs(seconds));
    on_device_in_child(move |device| {
        device.set_memory_limit(Some(256 * MIB))?;
        if !device.id().is_simulated() {
            stretch_the_driver(&device)?;
        }
        // It also loads kernels and sets up its pool on first use.
        soak(&device, Duration::from_secs(seconds.min(2)))?;
        let (free_before, alive_before, held_before) = resources(&device)?;
        let checked = soak(&device, Duration::from_secs(seconds))?;
        let (free, alive, held) = resources(&device)?;
        println!("{checked} buffers checked on {device}; {free_before} bytes free before, and {free} after");
        assert_eq!((alive, held_before, held), (alive_before, 0, 0));
        assert!(free >= free_before, "the card has {} bytes less free", free_before - free);
        Ok(())
    });
}
