//! The second process. It copies each layer that it is lent to pinned memory, and says when it did.
//!
//! Its link is its standard input. For each pass it prints a line when it is ready, and then one with the copies' times.

use std::io;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use tidegate::{ContextProgress, Device, DeviceSpec, Link, SharedSlice, WaitMode};

use super::cache;
use super::timing::{Span, Timed, now};

/// The first maps the cache, and is not timed.
pub const PASSES: usize = 2;

pub const CANNOT_TALK: &str = "the two processes could not talk";

#[derive(clap::Args)]
pub struct Options {
    layers: usize,
    layer_bytes: usize,
}

pub fn run(spec: DeviceSpec, options: &Options) -> Result<()> {
    WaitMode::Spin.set_for_this_thread();
    let (device, socket) = (Device::open(spec)?, io::stdin().as_fd().try_clone_to_owned().context(CANNOT_TALK)?);
    let (link, stream) = (Link::new(&device, socket.into())?, device.stream()?);
    let whole = device.alloc_pinned(options.layers.saturating_mul(options.layer_bytes))?;
    let mut exported = whole.into_chunks(options.layer_bytes)?;
    for _ in 0..PASSES {
        cache::poison(&mut exported)?;
        println!("ready");
        let progress: ContextProgress = link.receive()?;
        // Returning a loan takes a thread's time, so they are all kept until the end.
        let mut lent = Vec::new();
        let copies = exported.iter_mut().enumerate().map(|(layer, to)| -> tidegate::Result<Span> {
            progress.wait(layer)?;
            let (from, start) = (lent.push_mut(link.receive::<SharedSlice<u8>>()?), now());
            if device.id().is_simulated() {
                let copy = Timed::on(&stream, || stream.copy(from, to))?;
                return copy.span_since(&copy.start);
            }
            // A timed event would wait for this process's share of the card, which a copy does not need.
            stream.copy(from, to).and_then(|()| stream.synchronize()).map(|()| start..now())
        });
        let copies = copies.collect::<tidegate::Result<Vec<_>>>()?;
        cache::check(&exported, "overlapped")?;
        println!("{}", serde_json::to_string(&copies)?);
    }
    // Loans are returned in the background.
    Ok(device.synchronize()?)
}
