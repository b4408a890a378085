//! Killing the other process at a random moment never hangs this one, and never gives it wrong data.
//!
//! The producer writes a pass, lends its layers and takes them back, over and over. The consumer checks them.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use tidegate::{Buffer, ContextProgress, Device, Error, Link, Result, SharedSlice, Stream};

use crate::ends::shareable;
use crate::support::{eventually, on_device_in_child};

const ROLE_VARIABLE: &str = "TIDEGATE_TEST_VICTIM";
const LAYERS: usize = 4;
const LEN: usize = 4096;
const KILLS: usize = 100;
const AT_ONCE: usize = 5;

/// It ends only with an error. `started` is called once the other process has answered.
type Role = fn(&Link, &Stream, started: &dyn Fn()) -> Result<()>;
const ROLES: [Role; 2] = [produce, consume];

fn produce(link: &Link, stream: &Stream, started: &dyn Fn()) -> Result<()> {
    let mut cache = shareable(stream, LAYERS * LEN)?.into_chunks(LEN)?;
    for first in (0..).step_by(LAYERS) {
        let ((mut recorder, _), mut loans) = (ContextProgress::pair(stream.device(), LAYERS), Vec::new());
        link.send_progress(&mut recorder)?;
        for (layer, mut part) in cache.drain(..).enumerate() {
            // Half of it is written late.
            stream.fill(&mut part.view_mut(..LEN / 2)?, first + layer as u32)?;
            stream.fake_attention(&mut part.view_mut(LEN / 2..)?, first + layer as u32, Duration::from_micros(200))?;
            recorder.record(layer, stream)?;
            loans.push(link.lend(stream, part)?);
        }
        let mut token = shareable(stream, 1)?;
        stream.fill(&mut token, first)?;
        link.hand_over(stream, token)?;
        for (loan, value) in loans.into_iter().zip(first..) {
            let returned = loan.wait();
            cache.push(loan.reclaim()?);
            assert_eq!(stream.verify_fill(&cache[cache.len() - 1], value)?.wait()?, None);
            returned?;
        }
        started();
    }
    unreachable!()
}

fn consume(link: &Link, stream: &Stream, started: &dyn Fn()) -> Result<()> {
    for first in (0..).step_by(LAYERS) {
        let (progress, mut received) = (link.receive::<ContextProgress>()?, Vec::new());
        let outcome = (0..LAYERS).try_for_each(|layer| {
            progress.wait(layer)?;
            let lent: SharedSlice<u32> = link.receive()?;
            assert_eq!(stream.verify_fill(&lent, first + layer as u32)?.wait()?, None);
            received.push(lent);
            Ok(())
        });
        let token = outcome.and_then(|()| link.receive::<Buffer<u32>>());
        // What it has received stays, even if the producer has gone.
        for (lent, value) in received.iter().zip(first..) {
            assert_eq!(stream.verify_fill(lent, value)?.wait()?, None);
        }
        assert_eq!(stream.download(&token?)?, [first]);
        started();
    }
    unreachable!()
}

/// Plays a role beside a victim that has the other, and returns how long after the kill it learnt of it.
fn survive(device: &Device, test: &str, number: usize) -> Result<Duration> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let ((start, started), link) = (mpsc::channel(), Link::new(device, ours)?);
    let mut victim = Command::new(env::current_exe().unwrap())
        .args([test, "--exact"])
        .env(ROLE_VARIABLE, (1 - number % 2).to_string())
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let killer = thread::spawn(move || {
        // A few are killed as they start.
        if number % 20 >= 2 {
            _ = started.recv();
        }
        thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        assert_eq!(victim.try_wait().unwrap(), None, "the victim failed by itself");
        let killed_at = Instant::now();
        victim.kill().and_then(|()| victim.wait()).map(|_| killed_at).unwrap()
    });
    let error = ROLES[number % 2](&link, &device.stream()?, &move || _ = start.send(())).unwrap_err();
    let learnt_at = Instant::now();
    assert!(matches!(error, Error::PeerGone { .. }), "{error}");
    Ok(learnt_at - killer.join().unwrap())
}

/// The sockets and the shared memory that the process has open or mapped.
fn shared_things() -> usize {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|entry| fs::read_link(entry.path()).ok());
    let is_shared = |text: &str| text.starts_with("socket:") || text.contains("memfd:tidegate");
    let mappings = fs::read_to_string("/proc/self/maps").unwrap();
    targets.filter(|target| is_shared(&target.to_string_lossy())).count()
        + mappings.lines().filter(|line| is_shared(line)).count()
}

#[test]
fn either_side_outlives_a_hundred_deliberate_kills_of_the_other_and_leaks_nothing() {
    if let Ok(role) = env::var(ROLE_VARIABLE) {
        let (device, socket) = (Device::from_env().unwrap(), io::stdin().as_fd().try_clone_to_owned().unwrap());
        let link = Link::new(&device, socket.into()).unwrap();
        return ROLES[role.parse::<usize>().unwrap()](&link, &device.stream().unwrap(), &|| ()).unwrap();
    }
    let test = thread::current().name().unwrap().to_owned();
    on_device_in_child(move |device| {
        let (before, device, test) = (shared_things(), &device, &test);
        let delays = thread::scope(|scope| {
            let run =
                move |first| (first..KILLS).step_by(AT_ONCE).map(|number| survive(device, test, number)).collect();
            let threads: Vec<_> = (0..AT_ONCE).map(|first| scope.spawn(move || run(first))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<Vec<_>>>>()
        })?;
        println!("the slowest of {KILLS} deaths was seen after {:?}", delays.concat().into_iter().max().unwrap());
        eventually(|| device.trim().is_ok() && device.memory_stats().held_bytes == 0 && shared_things() == before);
        Ok(())
    });
}
