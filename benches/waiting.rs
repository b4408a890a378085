//! How soon a waiting thread wakes, what it costs others, and a hand-off between two threads.

pub mod support;

use std::hint::spin_loop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Condvar, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use criterion::Criterion;
use support::{DriverEvent, DriverStream, Group, clock, enter_context, group, print_paired_ratio, timed};
use tidegate::{ContextProgress, CpuGpuEvent, Device, Error, Stall, Stream, WaitMode};

const BOUND: Duration = Duration::from_secs(10);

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

fn awaited(criterion: &mut Criterion, device: &Device) {
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (mut group, stream) = (group(criterion, device, "wake"), device.stream().unwrap());
    let ours = waker(&stream, || {
        let (mut recorder, progress) = ContextProgress::pair(device, 1);
        recorder.record(0, &stream).unwrap();
        move || runtime.block_on(progress.wait_async(0)).unwrap()
    });
    let blocking = layer_waker(&stream, WaitMode::default());
    timed(&mut group, "tidegate, awaited", 1, || ours().latency);
    print_paired_ratio("wake: awaited over the default wait", || ours().latency, || blocking().latency);

    let streams = [(); 8].map(|()| device.stream().unwrap());
    let stalls = streams.each_ref().map(|stream| stream.stall(BOUND).unwrap());
    runtime.block_on(async {
        let tasks: tokio::task::JoinSet<_> =
            streams.iter().cycle().take(10_000).map(Stream::synchronize_async).collect();
        tokio::task::yield_now().await;
        let (start, cpu) = (Instant::now(), clock(libc::CLOCK_PROCESS_CPUTIME_ID));
        tokio::time::sleep(Duration::from_secs(2)).await;
        let share = (clock(libc::CLOCK_PROCESS_CPUTIME_ID) - cpu).div_duration_f64(start.elapsed());
        println!("10,000 pending futures on 8 streams: the process takes {:.1}% of a core", 100.0 * share);
        drop(stalls);
        tasks.join_all().await.into_iter().for_each(Result::unwrap);
    });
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
    support::run(&[wake, awaited, launch_beside_waiters, round_trip]);
}
