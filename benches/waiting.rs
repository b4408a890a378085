//! How soon a waiting thread wakes, what it costs others, what a crowd of futures costs, and a hand-off between two threads.

pub mod support;

use std::collections::VecDeque;
use std::hint::spin_loop;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Condvar, Mutex, mpsc};
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use criterion::Criterion;
use support::{DriverEvent, DriverStream, Group, clock, enter_context, group, print_paired_ratio, timed};
use tidegate::{
    AllocOptions, Buffer, ContextProgress, CpuGpuEvent, Device, Error, Role, Stall, Stream, WaitMode, WorkBeside,
};

const BOUND: Duration = Duration::from_secs(10);
const MIB: usize = 1 << 20;
const CROWDS: [usize; 2] = [1000, 10_000];

fn cpu_time_of_this_thread() -> Duration {
    clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// One wait for a stalled kernel, which another thread releases one to two milliseconds later.
struct Wake {
    /// From the release. Every contender pays the same few microseconds for the kernel to see it.
    latency: Duration,
    waited: Duration,
    busy: Duration,
}

/// `record` marks the stream behind the stall, and returns the wait for that mark.
fn waker<W: Fn()>(stream: &Stream, record: impl Fn() -> W) -> impl Fn() -> Wake {
    let ((stalls, to_release), (released, release_times)) = (mpsc::channel::<Stall>(), mpsc::channel());
    thread::spawn(move || {
        for stall in to_release {
            thread::sleep(Duration::from_micros(fastrand::u64(1000..2000)));
            let now = Instant::now();
            stall.release();
            released.send(now).unwrap();
        }
    });
    move || {
        let (stall, wait) = (stream.stall(BOUND).unwrap(), record());
        stalls.send(stall).unwrap();
        let (start, cpu) = (Instant::now(), cpu_time_of_this_thread());
        wait();
        let (woken, busy) = (Instant::now(), cpu_time_of_this_thread() - cpu);
        stream.synchronize().unwrap();
        Wake { latency: woken - release_times.recv().unwrap(), waited: woken - start, busy }
    }
}

fn layer_waker(stream: &Stream, mode: WaitMode) -> impl Fn() -> Wake {
    waker(stream, move || {
        mode.set_for_this_thread();
        let (mut recorder, progress) = ContextProgress::pair(stream.device(), 1);
        recorder.record(0, stream).unwrap();
        move || progress.wait(0).unwrap()
    })
}

fn event_waker(stream: &Stream, event: &DriverEvent) -> impl Fn() -> Wake {
    waker(stream, || {
        let raw = stream.borrow_raw(|scope| Ok::<_, Error>(scope.stream())).unwrap();
        // SAFETY: the stream is alive.
        unsafe { event.record(raw.as_ptr().cast()) };
        || event.synchronize()
    })
}

fn bench_wake(group: &mut Group<'_>, name: &str, wake: impl Fn() -> Wake) {
    let (mut waited, mut busy) = (Duration::ZERO, Duration::ZERO);
    timed(group, name, 1, || {
        let wake = wake();
        (waited, busy) = (waited + wake.waited, busy + wake.busy);
        wake.latency
    });
    if !waited.is_zero() {
        println!("wake/{name}: {:.1}% of a core while waiting", 100.0 * busy.div_duration_f64(waited));
    }
}

fn wake(criterion: &mut Criterion, device: &Device) {
    let (mut group, stream) = (group(criterion, device, "wake"), device.stream().unwrap());
    for (name, mode, peer) in
        [("spinning", WaitMode::Spin, "spinning event"), ("default", WaitMode::default(), "blocking event")]
    {
        let ours = layer_waker(&stream, mode);
        bench_wake(&mut group, &format!("tidegate, {name}"), &ours);
        if !device.id().is_simulated() {
            let event = DriverEvent::create(mode != WaitMode::Spin);
            let theirs = event_waker(&stream, &event);
            bench_wake(&mut group, peer, &theirs);
            print_paired_ratio(
                &format!("wake: tidegate, {name}, over a {peer}"),
                || ours().latency,
                || theirs().latency,
            );
        }
    }
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap()
}

fn awaited(criterion: &mut Criterion, device: &Device) {
    let runtime = &runtime();
    let (mut group, stream) = (group(criterion, device, "wake"), device.stream().unwrap());
    let ours = waker(&stream, || {
        let (mut recorder, progress) = ContextProgress::pair(device, 1);
        recorder.record(0, &stream).unwrap();
        move || runtime.block_on(progress.wait_async(0)).unwrap()
    });
    let blocking = layer_waker(&stream, WaitMode::default());
    timed(&mut group, "tidegate, awaited", 1, || ours().latency);
    print_paired_ratio("wake: awaited over the default wait", || ours().latency, || blocking().latency);
}

/// `future`, after its first poll.
fn begun<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    future
}

fn time<R>(work: impl FnOnce() -> R) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn print_idle_cost(name: &str) {
    let cpu = clock(libc::CLOCK_PROCESS_CPUTIME_ID);
    let wall = time(|| thread::sleep(Duration::from_secs(1)));
    let share = (clock(libc::CLOCK_PROCESS_CPUTIME_ID) - cpu).div_duration_f64(wall);
    println!("{name}: the process takes {:.1}% of a core", 100.0 * share);
}

/// Futures that wait for eight stalled streams, and a wait for another stream beside them.
fn crowd_on_streams(criterion: &mut Criterion, device: &Device) {
    let (runtime, streams, other) = (runtime(), [(); 8].map(|()| device.stream().unwrap()), device.stream().unwrap());
    for count in CROWDS {
        let name = format!("{count} futures on 8 streams");
        let stall = streams[0].stall(BOUND).unwrap();
        streams[1..].iter().for_each(|stream| stream.wait_stream(&streams[0]).unwrap());
        let crowd: Vec<_> = streams.iter().cycle().take(count).map(|it| begun(it.synchronize_async())).collect();
        print_idle_cost(&name);
        timed(&mut group(criterion, device, &name), "another wait", 1, || {
            other.sleep(Duration::ZERO).unwrap();
            time(|| runtime.block_on(other.synchronize_async()).unwrap())
        });
        stall.release();
        crowd.into_iter().for_each(|future| runtime.block_on(future).unwrap());
    }
}

/// Futures of a main pass that wait for side work's memory, all of one size or each of its own.
fn crowd_out_of_memory(criterion: &mut Criterion, device: &Device) {
    let (runtime, stream, beside) = (runtime(), device.stream().unwrap(), WorkBeside::new());
    let (main, _side) = (beside.declare(Role::Main), beside.declare(Role::Side));
    let request = |bytes, options| begun(stream.alloc_async::<u8>(bytes, options, Some(&main)));
    let wait_for = |bytes| request(bytes, AllocOptions::new());
    let pass_on = |held: &mut Option<Buffer<u8>>, waiter| {
        *held = None;
        *held = Result::ok(runtime.block_on(waiter));
    };
    device.set_memory_limit(Some(8 * MIB)).unwrap();
    for (count, (sizes, step)) in
        CROWDS.into_iter().flat_map(|count| [(count, ("one size", 0)), (count, ("all sizes", 1))])
    {
        let name = format!("{count} futures out of memory, {sizes}");
        let mut group = group(criterion, device, &name);
        let (mut large, mut small) = (stream.alloc::<u8>(6 * MIB).ok(), stream.alloc::<u8>(2 * MIB).ok());
        let mut crowd: VecDeque<_> = (0..count).map(|number| wait_for(6 * MIB - number * step)).collect();
        // This is refused as soon as it is looked at, which is after the others.
        runtime.block_on(stream.alloc_async::<u8>(9 * MIB, AllocOptions::new(), None)).unwrap_err();
        print_idle_cost(&name);

        timed(&mut group, "a timeout of 5 ms", 1, || {
            let options = AllocOptions::new().timeout(Duration::from_millis(5));
            time(|| runtime.block_on(request(6 * MIB, options)).unwrap_err())
        });
        timed(&mut group, "from a free to the newest, which alone fits", 1, || {
            let newest = wait_for(2 * MIB);
            thread::sleep(Duration::from_millis(1));
            time(|| pass_on(&mut small, newest))
        });
        timed(&mut group, "from a free to the oldest", 1, || {
            let oldest = crowd.pop_front().unwrap();
            let took = time(|| pass_on(&mut large, oldest));
            crowd.push_back(wait_for(large.as_ref().unwrap().len()));
            took
        });
        small = None;
        timed(&mut group, "a cached allocation beside them", 1000, || {
            time(|| (0..1000).for_each(|_| drop(stream.alloc::<u8>(256).unwrap())))
        });
        drop((crowd, large, small));
        device.synchronize().unwrap();
    }
    device.set_memory_limit(None).unwrap();
}

/// Downloads of one token that are all pending at once, under a limit on pinned memory.
fn crowd_of_downloads(criterion: &mut Criterion, device: &Device) {
    let (runtime, stream) = (runtime(), device.stream().unwrap());
    let token = stream.upload(&[7u32]).unwrap();
    device.pinned_pool().set_limit(Some(MIB)).unwrap();
    for count in CROWDS {
        timed(&mut group(criterion, device, &format!("{count} pending downloads")), "each", count, || {
            time(|| {
                let downloads: Vec<_> = (0..count).map(|_| stream.download_async(&token)).collect();
                downloads.into_iter().for_each(|download| _ = runtime.block_on(download).unwrap());
            })
        });
    }
    device.pinned_pool().set_limit(None).unwrap();
}

/// The launching thread's time for one layer, while other threads spin on each layer in turn. The
/// bystanders spin on a flag instead, which shows what busy threads cost on this machine whatever they do.
fn launch_beside_waiters(criterion: &mut Criterion, device: &Device) {
    const LAYERS: usize = 200;
    let (mut group, stream) = (group(criterion, device, "launch and record"), device.stream().unwrap());
    let pass = |waiters: usize, bystanders: usize| {
        let (mut recorder, progress) = ContextProgress::pair(device, LAYERS);
        let (ready, is_over) = (Barrier::new(waiters + bystanders + 1), AtomicBool::new(false));
        thread::scope(|scope| {
            for _ in 0..waiters {
                scope.spawn(|| {
                    WaitMode::Spin.set_for_this_thread();
                    ready.wait();
                    (0..LAYERS).for_each(|layer| progress.wait(layer).unwrap());
                });
            }
            for _ in 0..bystanders {
                scope.spawn(|| {
                    ready.wait();
                    while !is_over.load(Relaxed) {
                        spin_loop();
                    }
                });
            }
            ready.wait();
            let start = Instant::now();
            for layer in 0..LAYERS {
                stream.sleep(Duration::from_micros(10)).and_then(|()| recorder.record(layer, &stream)).unwrap();
            }
            let took = start.elapsed();
            is_over.store(true, Relaxed);
            stream.synchronize().map(|()| took).unwrap()
        })
    };
    for waiters in [0, 8] {
        timed(&mut group, &format!("{waiters} spinning waiters"), LAYERS, || pass(waiters, 0));
    }
    if !device.id().is_simulated() {
        print_paired_ratio("launch and record: 8 waiters over none", || pass(8, 0), || pass(0, 0));
        print_paired_ratio("launch and record: 8 bystanders over none", || pass(0, 8), || pass(0, 0));
    }
}

/// The usual way to hand an event to another thread.
#[derive(Default)]
struct Mailbox(Mutex<Option<DriverEvent>>, Condvar);

impl Mailbox {
    fn record(&self, stream: &DriverStream) {
        let event = DriverEvent::create(false);
        // SAFETY: the stream is alive.
        unsafe { event.record(stream.raw()) };
        *self.0.lock().unwrap() = Some(event);
        self.1.notify_one();
    }

    fn wait(&self, stream: &DriverStream) {
        let event = self.1.wait_while(self.0.lock().unwrap(), |event| event.is_none()).unwrap().take();
        stream.wait(&event.unwrap());
    }
}

const ROUND_TRIPS: usize = 500;

fn ping_pong(device: &Device, mut ping: impl FnMut(), mut pong: impl FnMut() + Send) -> Duration {
    thread::scope(|scope| {
        scope.spawn(|| {
            enter_context(device);
            (0..=ROUND_TRIPS).for_each(|_| pong());
        });
        ping();
        let start = Instant::now();
        (0..ROUND_TRIPS).for_each(|_| ping());
        start.elapsed()
    })
}

fn round_trip(criterion: &mut Criterion, device: &Device) {
    let mut group = group(criterion, device, "round trip");
    let (near, far) = (device.stream().unwrap(), device.stream().unwrap());
    let ((mut send, mut arrive), (mut reply, mut back)) = (CpuGpuEvent::pair(device), CpuGpuEvent::pair(device));
    timed(&mut group, "tidegate", ROUND_TRIPS, || {
        // With nothing queued on either stream, no wait would be needed at all.
        near.sleep(Duration::ZERO).unwrap();
        let ping = || send.record(&near).and_then(|()| back.wait(&near)).unwrap();
        let took = ping_pong(device, ping, || arrive.wait(&far).and_then(|()| reply.record(&far)).unwrap());
        near.synchronize().map(|()| took).unwrap()
    });
    if !device.id().is_simulated() {
        let (near, far, there, back) =
            (DriverStream::create(), DriverStream::create(), Mailbox::default(), Mailbox::default());
        timed(&mut group, "mutex, condition variable, fresh event", ROUND_TRIPS, || {
            let ping = || {
                there.record(&near);
                back.wait(&near);
            };
            let took = ping_pong(device, ping, || {
                there.wait(&far);
                back.record(&far);
            });
            near.synchronize();
            took
        });
    }
}

fn main() {
    support::run(&[
        wake,
        awaited,
        crowd_on_streams,
        crowd_out_of_memory,
        crowd_of_downloads,
        launch_beside_waiters,
        round_trip,
    ]);
}
