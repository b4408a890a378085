//! Happens-before, as vector clocks over streams.
//!
//! All host threads share one clock: what any of them has seen finish comes before everything that is
//! queued later. A clock drops what the host has seen, so it names only streams with work in flight.

use std::collections::HashMap;

/// A stream's identity within the machine, which outlives its handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SimStreamId {
    pub serial: usize,
    pub device: usize,
}

/// One operation: a stream, and how many that stream had up to and including it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub stream: SimStreamId,
    count: u64,
}

/// The latest step of each stream that something comes after.
pub type Clock = Vec<Step>;

#[derive(Default)]
struct Progress {
    queued: u64,
    /// How many of its steps the host has seen finish.
    seen: u64,
    /// What its next step comes after, on other streams.
    after: Clock,
    is_destroyed: bool,
}

#[derive(Default)]
pub struct Order {
    /// A stream that is missing has no unfinished steps.
    streams: HashMap<SimStreamId, Progress>,
}

impl Order {
    pub fn next_step(&mut self, stream: SimStreamId) -> Step {
        let progress = self.streams.entry(stream).or_default();
        progress.queued += 1;
        Step { stream, count: progress.queued }
    }

    /// Whether the host has seen `step` finish. That the executor has run it is not enough.
    pub fn is_seen(&self, step: Step) -> bool {
        self.streams.get(&step.stream).is_none_or(|progress| step.count <= progress.seen)
    }

    /// Whether `step` comes before what `stream` does next, or with no stream, what the host does next.
    pub fn precedes(&self, step: Step, stream: Option<SimStreamId>) -> bool {
        let covers = |known: &Step| known.stream == step.stream && known.count >= step.count;
        let has_waited = |stream| self.streams.get(&stream).is_some_and(|progress| progress.after.iter().any(covers));
        stream == Some(step.stream) || self.is_seen(step) || stream.is_some_and(has_waited)
    }

    /// What a record behind all the work of `streams` comes after.
    pub fn end_of(&self, streams: impl IntoIterator<Item = SimStreamId>) -> Clock {
        let known = streams.into_iter().filter_map(|stream| Some((stream, self.streams.get(&stream)?)));
        self.join(known.flat_map(|(stream, it)| it.after.iter().copied().chain([Step { stream, count: it.queued }])))
    }

    pub fn end_of_device(&self, device: usize) -> Clock {
        self.end_of(self.streams.keys().copied().filter(|stream| stream.device == device))
    }

    pub fn wait(&mut self, stream: SimStreamId, record: &Clock) {
        let known = self.streams.get(&stream).into_iter().flat_map(|progress| &progress.after);
        let after = self.join(known.chain(record).copied());
        self.streams.entry(stream).or_default().after = after;
    }

    /// The host has been told that a record has been reached.
    pub fn see(&mut self, record: &Clock) {
        for step in record {
            self.update(step.stream, |progress| progress.seen = progress.seen.max(step.count));
        }
    }

    /// The device's work was lost to a fault, so it will touch nothing more.
    pub fn forget_device(&mut self, device: usize) {
        self.streams.retain(|stream, _| stream.device != device);
    }

    pub fn destroy_stream(&mut self, stream: SimStreamId) {
        self.update(stream, |progress| progress.is_destroyed = true);
    }

    fn update(&mut self, stream: SimStreamId, change: impl FnOnce(&mut Progress)) {
        let Some(progress) = self.streams.get_mut(&stream) else { return };
        change(progress);
        if progress.is_destroyed && progress.seen == progress.queued {
            self.streams.remove(&stream);
        }
    }

    /// The latest unfinished step of each stream.
    fn join(&self, steps: impl Iterator<Item = Step>) -> Clock {
        let mut clock: Clock = steps.filter(|&step| !self.is_seen(step)).collect();
        clock.sort_unstable_by_key(|step| (step.stream, std::cmp::Reverse(step.count)));
        clock.dedup_by_key(|step| step.stream);
        clock
    }
}
