//! How costs grow with the streams, the holes, the work in flight and the graphs, on the simulated device.
//!
//! Each case is timed at a size and at ten times that size. The times are for one operation, so a ratio of 1 is a
//! cost that does not grow. Arguments, if there are any, name the cases to run.

#[path = "support/graph_costs.rs"]
mod graph_costs;

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use graph_costs::{Cost, cost_at};
use tidegate::{
    AllocOptions, Device, HostAccessibleAllocator, Result, Simulation, SimulationOptions, Source, Stall, Stream,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The bound of the stalls, which all end sooner.
const LONG: Duration = Duration::from_secs(600);
/// Each time is the least of this many, since other programs can only add to it.
const TIMINGS: usize = 5;
/// A case is not timed again once it has taken this long.
const ENOUGH: Duration = Duration::from_secs(4);

/// A name, the smaller size, and what gives the time of one operation at a size.
type Case = (&'static str, usize, fn(&Device, usize) -> Result<Duration>);

const CASES: &[Case] = &[
    ("miss_beside_stalled_streams", 40, miss_beside_stalled_streams),
    ("read_on_many_streams", 40, read_on_many_streams),
    ("growth_beside_holes", 1000, growth_beside_holes),
    ("producer_ahead_of_consumer", 1000, producer_ahead_of_consumer),
    ("producer_ahead_at_a_limit", 1000, producer_ahead_at_a_limit),
    ("moves_beside_holes", 1000, moves_beside_holes),
    ("new_stream_beside_busy_ones", 100, new_stream_beside_busy_ones),
    ("pool_on_many_streams", 40, pool_on_many_streams),
    ("upload_ahead_of_a_stream", 300, upload_ahead_of_a_stream),
    ("host_accessible_ahead_of_a_stream", 300, host_accessible_ahead_of_a_stream),
    ("device_synchronize", 100, device_synchronize),
];

fn main() -> Result<()> {
    let named: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let is_wanted = |name: &str| named.is_empty() || named.iter().any(|wanted| wanted == name);
    for (name, size, case) in CASES.iter().copied().filter(|(name, ..)| is_wanted(name)) {
        let (start, mut small, mut large) = (Instant::now(), Duration::MAX, Duration::MAX);
        for _ in (0..TIMINGS).take_while(|_| start.elapsed() < ENOUGH) {
            small = small.min(on_new_device(|device| case(device, size))?);
            large = large.min(on_new_device(|device| case(device, 10 * size))?);
        }
        println!(
            "{name}: {small:.1?} at {size}, {large:.1?} at {}, ratio {:.1}",
            10 * size,
            large.div_duration_f64(small)
        );
    }
    for (name, size, case) in graph_costs::CASES.iter().copied().filter(|(name, ..)| is_wanted(name)) {
        let (start, mut least) = (Instant::now(), [Cost { time: Duration::MAX, heap: 0 }; 2]);
        for _ in (0..TIMINGS).take_while(|_| start.elapsed() < ENOUGH) {
            for (least, size) in least.iter_mut().zip([size, 10 * size]) {
                *least = std::cmp::min_by_key(*least, cost_at(size, case)?, |cost| cost.time);
            }
        }
        let [Cost { time: small, heap: few }, Cost { time: large, heap: more }] = least;
        println!(
            "{name}: {small:.1?} and {few} B at {size}, {large:.1?} and {more} B at {}, ratios {:.1} and {:.1}",
            10 * size,
            large.div_duration_f64(small),
            more.max(1) as f64 / few.max(1) as f64
        );
    }
    if is_wanted("idle_cpu") {
        for count in [100, 1000] {
            println!("idle_cpu: {:.1}% of a core at {count}", 100.0 * on_new_device(|device| idle_cpu(device, count))?);
        }
    }
    Ok(())
}

/// Leaves nothing running in the background. The race checker is off, since its cost is not in question.
fn on_new_device<R>(case: impl FnOnce(&Device) -> Result<R>) -> Result<R> {
    let simulation = Simulation::new(SimulationOptions::new().race_checker(false))?;
    let result = case(&simulation.devices()[0])?;
    simulation.devices()[0].synchronize().map(|()| result)
}

fn time_each(count: usize, mut operation: impl FnMut() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    (0..count).try_for_each(|_| operation()).map(|()| start.elapsed() / count as u32)
}

fn streams(device: &Device, count: usize) -> Result<Vec<Stream>> {
    (0..count).map(|_| device.stream()).collect()
}

fn stall_all(streams: &[Stream]) -> Result<Vec<Stall>> {
    streams.iter().map(|stream| stream.stall(LONG)).collect()
}

/// One cache miss, while each of `count` stalled streams has a dropped block pending.
fn miss_beside_stalled_streams(device: &Device, count: usize) -> Result<Duration> {
    let (stream, others) = (device.stream()?, streams(device, count)?);
    let mut blocks = others.iter().map(|other| other.alloc::<u8>(2 * MIB)).collect::<Result<Vec<_>>>()?;
    let _stalls = stall_all(&others)?;
    others.iter().zip(&mut blocks).try_for_each(|(other, block)| other.fill(&mut block.view_mut(..1)?, 0))?;
    drop(blocks);
    let mut kept = vec![stream.alloc::<u8>(16 * MIB)?];
    time_each(10, || stream.alloc::<u8>(16 * MIB).map(|buffer| kept.push(buffer)))
}

/// One read, with its share of a write, of a buffer that is read on `count` streams between writes.
fn read_on_many_streams(device: &Device, count: usize) -> Result<Duration> {
    let (writer, readers) = (device.stream()?, streams(device, count)?);
    let mut weights = writer.upload(&[1u32; 16])?;
    let mut copies = readers.iter().map(|reader| reader.alloc::<u32>(16)).collect::<Result<Vec<_>>>()?;
    device.synchronize()?;
    let round = time_each(10, || {
        readers.iter().zip(&mut copies).try_for_each(|(reader, copy)| reader.copy(&weights, copy))?;
        writer.fill(&mut weights, 2)
    })?;
    Ok(round / count as u32)
}

/// One allocation that must grow, beside `count` holes that are too small for it.
fn growth_beside_holes(device: &Device, count: usize) -> Result<Duration> {
    let stream = device.stream()?;
    let pairs = (0..count).map(|_| Ok((stream.alloc::<u8>(1536 * KIB)?, stream.alloc::<u8>(1536 * KIB)?)));
    let (holes, mut kept): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
    drop(holes);
    time_each(50, || stream.alloc::<u8>(16 * MIB).map(|buffer| kept.push(buffer)))
}

/// One step of a producer that gets `count` steps ahead of a stalled consumer.
fn producer_ahead_of_consumer(device: &Device, count: usize) -> Result<Duration> {
    let (producer, consumer) = (device.stream()?, device.stream()?);
    let (mut sink, _stall) = (consumer.alloc::<u8>(16)?, consumer.stall(LONG)?);
    time_each(count, || {
        let mut batch = producer.alloc::<u8>(16 * MIB)?;
        producer.fill(&mut batch.view_mut(..16)?, 1)?;
        consumer.copy(&batch.view(..16)?, &mut sink)
    })
}

/// One such step, when the producer has filled the limit with `count` blocks that the consumer has yet to read.
fn producer_ahead_at_a_limit(device: &Device, count: usize) -> Result<Duration> {
    let (producer, consumer) = (device.stream()?, device.stream()?);
    let (mut sink, _stall) = (consumer.alloc::<u8>(16)?, consumer.stall(LONG)?);
    device.set_memory_limit(Some(count * 16 * MIB + 2 * MIB))?;
    let mut step = || consumer.copy(&producer.alloc::<u8>(16 * MIB)?.view(..16)?, &mut sink);
    time_each(count, &mut step)?;
    time_each(200, step)
}

/// One allocation that must move pages, at a limit, out of some of `count` holes.
fn moves_beside_holes(device: &Device, count: usize) -> Result<Duration> {
    let stream = device.stream()?;
    let pairs = (0..count).map(|_| Ok((stream.alloc::<u8>(3 * MIB)?, stream.alloc::<u8>(1536 * KIB)?)));
    let (holes, mut kept): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
    device.set_memory_limit(Some(device.memory_stats().held_bytes))?;
    drop(holes);
    time_each(20, || stream.alloc::<u8>(16 * MIB).map(|buffer| kept.push(buffer)))
}

/// Making a stream, using it and dropping it, beside `count` dropped streams that are stalled.
fn new_stream_beside_busy_ones(device: &Device, count: usize) -> Result<Duration> {
    let _stalls = stall_all(&streams(device, count)?)?;
    time_each(2000, || device.stream().and_then(|stream| stream.download(&stream.alloc_zeroed::<u8>(1)?)).map(drop))
}

/// An allocation from the driver's pool and its free, on each of `count` streams in turn.
fn pool_on_many_streams(device: &Device, count: usize) -> Result<Duration> {
    let streams = streams(device, count)?;
    let (mut cycle, options) = (streams.iter().cycle(), AllocOptions::new().source(Source::DriverPool));
    time_each(2000, || cycle.next().expect("it is a cycle").alloc_with::<u8>(KIB, options).map(drop))
}

/// One of `count` small uploads to a stalled stream.
fn upload_ahead_of_a_stream(device: &Device, count: usize) -> Result<Duration> {
    let stream = device.stream()?;
    let (mut target, _stall) = (stream.alloc::<u8>(KIB)?, stream.stall(LONG)?);
    time_each(count, || stream.upload_into(&[0; KIB], &mut target))
}

/// One of `count` host-accessible blocks that are dropped behind a stalled stream.
fn host_accessible_ahead_of_a_stream(device: &Device, count: usize) -> Result<Duration> {
    let (stream, allocator) = (device.stream()?, HostAccessibleAllocator::new(device)?);
    let _stall = stream.stall(LONG)?;
    time_each(count, || stream.fill(&mut allocator.alloc::<u8>(MIB)?.view_mut(..1)?, 0))
}

/// One `Device::synchronize` of `count` streams that have a launch each. This is a total, so 10 is linear.
fn device_synchronize(device: &Device, count: usize) -> Result<Duration> {
    let streams = streams(device, count)?;
    drop(stall_all(&streams)?);
    time_each(1, || device.synchronize())
}

/// The share of a core that the process uses asleep, with `count` dropped streams that have stalled work.
fn idle_cpu(device: &Device, count: usize) -> Result<f64> {
    let _stalls = stall_all(&streams(device, count)?)?;
    thread::sleep(Duration::from_millis(500));
    let (start, before) = (Instant::now(), cpu_time());
    thread::sleep(Duration::from_secs(4));
    Ok((cpu_time() - before).div_duration_f64(start.elapsed()))
}

/// The process's user and system time, which Linux gives in hundredths of a second.
fn cpu_time() -> Duration {
    let stat = fs::read_to_string("/proc/self/stat").expect("this is Linux");
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    Duration::from_millis(10 * fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
}
