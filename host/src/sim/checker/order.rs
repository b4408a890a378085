//! Happens-before, as vector clocks over streams.
//!
//! All host threads share one clock: what any of them has seen finish comes before everything that is
//! queued later. A clock drops what the host has seen, so it names only streams with work in flight.

use std::collections::HashMap;

use crate::driver::RawEvent;
use crate::sim::agenda::SimStreamId;

/// One operation: a stream, and how many that stream had up to and including it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub stream: SimStreamId,
    count: u64,
}

/// The latest step of each stream that something comes after.
type Clock = Vec<Step>;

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
    /// What each event's latest record comes after.
    events: HashMap<RawEvent, Clock>,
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
        stream == Some(step.stream)
            || self.is_seen(step)
            || stream
                .and_then(|stream| self.streams.get(&stream))
                .is_some_and(|progress| progress.after.iter().any(covers))
    }

    pub fn record(&mut self, event: RawEvent, stream: SimStreamId) {
        self.events.insert(event, self.join(self.tail(stream)));
    }

    pub fn record_on_device(&mut self, event: RawEvent, device: usize) {
        let streams = self.streams.keys().filter(|stream| stream.device == device);
        self.events.insert(event, self.join(streams.flat_map(|&stream| self.tail(stream))));
    }

    pub fn wait(&mut self, stream: SimStreamId, event: RawEvent) {
        let known = self.streams.get(&stream).into_iter().flat_map(|progress| &progress.after);
        let after = self.join(known.chain(self.events.get(&event).into_iter().flatten()).copied());
        self.streams.entry(stream).or_default().after = after;
    }

    /// The host has been told that `event` has finished.
    pub fn see(&mut self, event: RawEvent) {
        for step in self.events.remove(&event).into_iter().flatten() {
            self.update(step.stream, |progress| progress.seen = progress.seen.max(step.count));
        }
    }

    /// The device's work was lost to a fault, so it will touch nothing more.
    pub fn lose(&mut self, device: usize) {
        self.streams.retain(|stream, _| stream.device != device);
    }

    pub fn destroy_stream(&mut self, stream: SimStreamId) {
        self.update(stream, |progress| progress.is_destroyed = true);
    }

    pub fn destroy_event(&mut self, event: RawEvent) {
        self.events.remove(&event);
    }

    fn update(&mut self, stream: SimStreamId, change: impl FnOnce(&mut Progress)) {
        let Some(progress) = self.streams.get_mut(&stream) else { return };
        change(progress);
        if progress.is_destroyed && progress.seen == progress.queued {
            self.streams.remove(&stream);
        }
    }

    /// The steps that the end of `stream` comes after.
    fn tail(&self, stream: SimStreamId) -> impl Iterator<Item = Step> {
        let progress = self.streams.get(&stream).into_iter();
        progress
            .flat_map(move |progress| progress.after.iter().copied().chain([Step { stream, count: progress.queued }]))
    }

    /// The latest unfinished step of each stream.
    fn join(&self, steps: impl Iterator<Item = Step>) -> Clock {
        let mut clock: Clock = steps.filter(|&step| !self.is_seen(step)).collect();
        clock.sort_unstable_by_key(|step| (step.stream, std::cmp::Reverse(step.count)));
        clock.dedup_by_key(|step| step.stream);
        clock
    }
}
