//! A log of a history, and the promise that it is held to.
//!
//! With several threads nobody knows at which moment of a call it took effect. So a block counts from before its
//! allocation until after its drop, a limit from before it is set until after the next is, and a refusal is right if the
//! request did not fit at some moment of its call. With one thread that is exact.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Mutex;

use tidegate::{Buffer, Device, Result, Source, Stream};

use crate::support::{GRANULE, MIB, alloc_from};

/// What a block counts for. The log must be told it again when the block is dropped.
#[derive(Clone)]
pub enum Footprint {
    Granules(Range<usize>),
    Elsewhere(usize),
}

#[derive(Clone)]
enum Event {
    /// A call whose outcome is not known yet.
    Asking,
    Taking(Footprint),
    /// The end of a call that gave this many bytes.
    Granted(usize),
    Refusing(usize),
    /// The end of the call that began at this place in the log.
    Refused(usize),
    Dropped(Footprint, usize),
    Limiting(usize),
    Limited,
}

#[derive(Default)]
pub struct Log(Mutex<Vec<Event>>);

#[derive(Default)]
pub struct Counts {
    histories: usize,
    pub requests: usize,
    pub refusals: usize,
    limits: usize,
}

impl Log {
    pub fn allocate(&self, stream: &Stream, source: Source, bytes: usize) -> Result<(Buffer<u8>, Footprint)> {
        let place = self.note(Event::Asking);
        let outcome = alloc_from(stream, source, bytes).map(|buffer| {
            let start = buffer.address().get() as usize;
            let footprint = match source {
                Source::Caching => Footprint::Granules(start / GRANULE..(start + bytes).div_ceil(GRANULE)),
                _ => Footprint::Elsewhere(bytes.next_multiple_of(if bytes > MIB { GRANULE } else { 512 })),
            };
            (buffer, footprint)
        });
        let (begin, end) = match &outcome {
            Ok((_, footprint)) => (Event::Taking(footprint.clone()), Event::Granted(bytes)),
            Err(_) => (Event::Refusing(bytes), Event::Refused(place)),
        };
        let mut events = self.0.lock().unwrap();
        events[place] = begin;
        events.push(end);
        outcome
    }

    pub fn drop(&self, buffer: Buffer<u8>, footprint: Footprint) {
        let bytes = buffer.len();
        drop(buffer);
        self.note(Event::Dropped(footprint, bytes));
    }

    /// Only one thread may call this.
    pub fn set_limit(&self, device: &Device, bytes: usize) -> Result<()> {
        self.note(Event::Limiting(bytes));
        device.set_memory_limit(Some(bytes)).map(|()| _ = self.note(Event::Limited))
    }

    /// The largest request that must now succeed, if no call is in flight.
    pub fn room(&self) -> usize {
        let mut tally = Tally::default();
        self.0.lock().unwrap().iter().for_each(|event| tally.apply(event));
        tally.room() / GRANULE * GRANULE
    }

    pub fn audit(&self, is_one_thread: bool, counts: &mut Counts) -> Result<(), String> {
        let events = self.0.lock().unwrap();
        let (mut tally, mut rooms) = (Tally::default(), Vec::new());
        for (place, event) in events.iter().enumerate() {
            tally.apply(event);
            rooms.push(tally.room());
            match *event {
                Event::Refused(begin) => {
                    let Event::Refusing(bytes) = events[begin] else { unreachable!() };
                    let room = rooms[begin..].iter().min().unwrap();
                    if bytes.next_multiple_of(GRANULE) <= *room {
                        return Err(format!("at event {place}, {bytes} bytes were refused with room for {room}"));
                    }
                    (counts.requests, counts.refusals) = (counts.requests + 1, counts.refusals + 1);
                }
                Event::Granted(bytes) if is_one_thread && tally.live > tally.limit => {
                    let Tally { live, limit, .. } = tally;
                    return Err(format!("at event {place}, {bytes} bytes made {live} live, past {limit}"));
                }
                Event::Granted(_) => counts.requests += 1,
                Event::Limited => counts.limits += 1,
                _ => {}
            }
        }
        counts.histories += 1;
        Ok(())
    }

    fn note(&self, event: Event) -> usize {
        let mut events = self.0.lock().unwrap();
        events.push(event);
        events.len() - 1
    }
}

#[derive(Default)]
struct Tally {
    /// How many blocks begin or end in each granule.
    edges: HashMap<usize, usize>,
    /// The rest of what is in use: the granules within blocks, and other sources.
    rest: usize,
    live: usize,
    limit: usize,
    next_limit: usize,
}

impl Tally {
    fn apply(&mut self, event: &Event) {
        match event {
            Event::Taking(footprint) => self.count(footprint, 1),
            Event::Granted(bytes) => self.live += bytes,
            Event::Dropped(footprint, bytes) => {
                self.count(footprint, -1);
                self.live -= bytes;
            }
            Event::Limiting(limit) => self.next_limit = *limit,
            Event::Limited => self.limit = self.next_limit,
            Event::Asking | Event::Refusing(_) | Event::Refused(_) => {}
        }
    }

    fn count(&mut self, footprint: &Footprint, sign: isize) {
        let rest = match footprint {
            Footprint::Elsewhere(bytes) => *bytes,
            Footprint::Granules(granules) => {
                for edge in [granules.start, granules.end - 1] {
                    let blocks = self.edges.entry(edge).or_default();
                    *blocks = blocks.strict_add_signed(sign);
                    if *blocks == 0 {
                        self.edges.remove(&edge);
                    }
                }
                granules.len().saturating_sub(2) * GRANULE
            }
        };
        self.rest = self.rest.strict_add_signed(sign * rest.cast_signed());
    }

    fn room(&self) -> usize {
        self.limit.min(self.next_limit).saturating_sub(self.rest + self.edges.len() * GRANULE)
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { histories, requests, refusals, limits } = self;
        write!(f, "{histories} histories, {requests} requests, {limits} limits, {refusals} refusals, all of them right")
    }
}
