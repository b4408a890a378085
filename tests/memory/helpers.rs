//! The set-up and the steps that many of these tests share.

use std::thread;

use tidegate::{Buffer, Device, DriverCall, Error, Memory, Result, SimulationOptions, Source, Stall, Stream};

use crate::support::{LONG, on_device, on_simulation};

pub const SOURCES: [Source; 3] = [Source::Caching, Source::Plain, Source::DriverPool];

/// As `on_device`, with as many new streams as `test` takes.
pub fn with_streams<const N: usize>(test: impl FnOnce(Device, [Stream; N]) -> Result<()> + Send + 'static) {
    on_device(|device| test(device.clone(), streams_of(&device)));
}

/// As `with_streams`, under a limit on the device's memory.
pub fn with_limit<const N: usize>(bytes: usize, test: impl FnOnce(Device, [Stream; N]) -> Result<()> + Send + 'static) {
    with_streams(move |device, streams| device.set_memory_limit(Some(bytes)).and_then(|()| test(device, streams)));
}

/// As `with_streams`, on the first device of a simulation.
pub fn simulated<const N: usize>(
    options: SimulationOptions,
    test: impl FnOnce(Device, [Stream; N]) -> Result<()> + Send + 'static,
) {
    on_simulation(options, |simulation| test(simulation.devices()[0].clone(), streams_of(&simulation.devices()[0])));
}

fn streams_of<const N: usize>(device: &Device) -> [Stream; N] {
    [(); N].map(|()| device.stream().unwrap())
}

/// Whether it failed for want of device memory.
pub fn is_refused<T>(outcome: Result<T>) -> bool {
    matches!(outcome, Err(Error::OutOfMemory { .. }))
}

pub fn many(stream: &Stream, count: usize, bytes: usize) -> Result<Vec<Buffer<u8>>> {
    (0..count).map(|_| stream.alloc(bytes)).collect()
}

/// Queues work on `buffer` that is quick however large it is.
pub fn touch(stream: &Stream, buffer: &mut Buffer<u8, impl Memory>) -> Result<()> {
    stream.fill(&mut buffer.view_mut(..1)?, 0)
}

/// Drops `buffers` with work on them, so that their frees are pending until the stall ends.
pub fn drop_behind_stall<M: Memory>(
    stream: &Stream,
    buffers: impl IntoIterator<Item = Buffer<u8, M>>,
) -> Result<Stall> {
    let stall = stream.stall(LONG)?;
    buffers.into_iter().try_for_each(|mut buffer| touch(stream, &mut buffer))?;
    Ok(stall)
}

/// Requires that `elements` come back from the device as they went.
pub fn round_trip<T: bytemuck::Pod + PartialEq>(stream: &Stream, elements: &[T]) -> Result<()> {
    stream.download(&stream.upload(elements)?).map(|back| assert!(back == elements))
}

/// How many driver calls of `kind` are made during `work`.
pub fn calls_during<T>(device: &Device, kind: DriverCall, work: impl FnOnce() -> Result<T>) -> Result<usize> {
    let before = device.driver_calls();
    work().map(|_| device.driver_calls().since(&before).of(kind) as usize)
}

/// Runs `work` for each of `items` on a thread of its own, all at once.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
