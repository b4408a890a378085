//! What crossing to another process costs: a layer's wake, and a gibibyte. `benches/peers/share.py` times PyTorch's.
//!
//! The other process is this program again. Its link is its standard input, and it prints the time whenever it has something.

pub mod support;

use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use support::{clock, print_paired_ratio};
use tidegate::{
    AllocOptions, Buffer, ContextProgress, Device, Link, ProgressRecorder, Result, SharedSlice, Source, Stream,
    WaitMode,
};

const CHILD_VARIABLE: &str = "TIDEGATE_BENCH_CHILD";
const GIB: usize = 1 << 30;
const HAND_OVERS: usize = 21;

fn now() -> Duration {
    clock(libc::CLOCK_MONOTONIC)
}

fn child(device: &Device) -> Result<()> {
    let (link, stream) =
        (Link::new(device, io::stdin().as_fd().try_clone_to_owned().unwrap().into())?, device.stream()?);
    let say = || println!("{}", now().as_nanos());
    say();
    for _ in 0..HAND_OVERS {
        let buffer: Buffer<u8> = link.receive()?;
        say();
        link.hand_over(&stream, buffer)?;
    }
    for _ in 0..HAND_OVERS {
        let _lent: SharedSlice<u8> = link.receive()?;
        say();
    }
    while let Ok(progress) = link.receive::<ContextProgress>() {
        progress.wait(0).map(|()| say())?;
    }
    Ok(())
}

fn print_first_and_warm(name: &str, mut times: Vec<Duration>) {
    let first = times.remove(0);
    times.sort();
    println!("{name}: {first:.1?} the first time, and then {:.1?}", times[times.len() / 2]);
}

/// From the release of a stalled kernel until the waiter, which `tell` tells of the pass, is `woken`.
fn wake(
    stream: &Stream,
    tell: impl FnOnce(&mut ProgressRecorder, ContextProgress),
    woken: impl FnOnce() -> Duration,
) -> Duration {
    let (stall, (mut recorder, progress)) =
        (stream.stall(Duration::from_secs(10)).unwrap(), ContextProgress::pair(stream.device(), 1));
    tell(&mut recorder, progress);
    recorder.record(0, stream).unwrap();
    thread::sleep(Duration::from_micros(fastrand::u64(1000..2000)));
    let released_at = now();
    stall.release();
    let latency = woken() - released_at;
    stream.synchronize().map(|()| latency).unwrap()
}

fn main() -> Result<()> {
    WaitMode::Spin.set_for_this_thread();
    let device = Device::from_env()?;
    if env::var_os(CHILD_VARIABLE).is_some() {
        return child(&device);
    }
    println!("{device}");
    let (ours, theirs) = UnixStream::pair().unwrap();
    #[expect(clippy::zombie_processes, reason = "after an error, this process ends and so does the child")]
    let mut child = Command::new(env::current_exe().unwrap())
        .env(CHILD_VARIABLE, "1")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut heard = || Duration::from_nanos(lines.next().unwrap().unwrap().parse().unwrap());
    let (link, stream) = (Link::new(&device, ours)?, device.stream()?);
    let allocate = || stream.alloc_with::<u8>(GIB, AllocOptions::new().source(Source::Shareable));
    heard();

    let (mut buffer, mut moves) = (allocate()?, Vec::new());
    for _ in 0..HAND_OVERS {
        let start = device.synchronize().map(|()| now())?;
        link.hand_over(&stream, buffer)?;
        moves.push(heard() - start);
        buffer = link.receive()?;
    }
    print_first_and_warm("handing over 1 GiB", moves);
    let (mut buffer, mut loans) = (allocate()?, Vec::new());
    for _ in 0..HAND_OVERS {
        let (start, loan) = (now(), link.lend(&stream, buffer)?);
        loans.push(heard() - start);
        buffer = loan.wait().and_then(|()| Ok(loan.reclaim()?))?;
    }
    print_first_and_warm("lending 1 GiB", loans);

    let ((passes, to_wait_for), (woke, wakes)) = (mpsc::channel::<ContextProgress>(), mpsc::channel());
    thread::spawn(move || {
        WaitMode::Spin.set_for_this_thread();
        to_wait_for.iter().for_each(|progress| progress.wait(0).map(|()| woke.send(now()).unwrap()).unwrap());
    });
    let mut across = || wake(&stream, |recorder, _| link.send_progress(recorder).unwrap(), &mut heard);
    let mut within = || wake(&stream, |_, progress| passes.send(progress).unwrap(), || wakes.recv().unwrap());
    for (name, wake) in [("across processes", &mut across as &mut dyn FnMut() -> Duration), ("within one", &mut within)]
    {
        print_first_and_warm(&format!("a layer's wake, {name}"), (0..100).map(|_| wake()).collect());
    }
    print_paired_ratio("a layer's wake: across processes over within one", across, within);
    drop(link);
    assert!(child.wait().unwrap().success());
    Ok(())
}
