//! When each kernel and copy ran, by the device's own clock.

use std::ops::Range;
use std::time::Duration;

use tidegate::{Event, Result, Stream};

/// Queued work, between two timed events.
pub struct Timed {
    pub start: Event,
    end: Event,
}

impl Timed {
    /// Times what `queue` puts on `stream`.
    pub fn on(stream: &Stream, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let start = stream.record_timed_event()?;
        queue()?;
        Ok(Self { start, end: stream.record_timed_event()? })
    }

    /// The stretches between each event and the next.
    pub fn between(events: &[Event]) -> Vec<Self> {
        events.windows(2).map(|pair| Self { start: pair[0].clone(), end: pair[1].clone() }).collect()
    }

    pub fn span_since(&self, origin: &Event) -> Result<Span> {
        self.end.synchronize()?;
        Ok(self.start.elapsed_since(origin)?..self.end.elapsed_since(origin)?)
    }
}

/// The time on a clock that every process of the machine shares.
pub fn now() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

/// When some work ran, counted from the start of its run.
pub type Span = Range<Duration>;

/// The spans of one kind of work: one for each layer, in order, and at least one.
pub struct Track(pub Vec<Span>);

impl Track {
    pub fn busy(&self) -> Duration {
        self.0.iter().map(|span| span.end.saturating_sub(span.start)).sum()
    }

    pub fn mean(&self) -> Duration {
        self.busy() / self.0.len() as u32
    }

    /// The share of each of `columns` equal parts of `whole` in which the track was busy.
    pub fn load(&self, whole: Duration, columns: usize) -> Vec<f64> {
        let place = |time: Duration| time.div_duration_f64(whole) * columns as f64;
        let mut load = vec![0.0; columns];
        for span in &self.0 {
            let (start, end) = (place(span.start), place(span.end));
            for (column, share) in load.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
                *share += end.min(column as f64 + 1.0) - start.max(column as f64);
            }
        }
        load
    }
}

/// One run.
pub struct Tracks {
    pub compute: Track,
    pub copy: Track,
}

impl Tracks {
    /// Waits for the work, and reads its times. There must be at least one kernel.
    pub fn measure(kernels: &[Timed], copies: &[Timed]) -> Result<Self> {
        let origin = &kernels[0].start;
        let track = |work: &[Timed]| work.iter().map(|work| work.span_since(origin)).collect::<Result<_>>().map(Track);
        Ok(Self { compute: track(kernels)?, copy: track(copies)? })
    }

    /// From the start of the first kernel to the end of the last copy.
    pub fn total(&self) -> Duration {
        self.copy.0.last().map_or(Duration::ZERO, |span| span.end)
    }

    pub fn named(&self) -> [(&'static str, &Track); 2] {
        [("compute", &self.compute), ("copy", &self.copy)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_loads_each_column_by_the_part_that_it_covers() {
        let ms = Duration::from_millis;
        let track = Track(vec![ms(250)..ms(1250), ms(1875)..ms(2000)]);
        assert_eq!(track.load(ms(2000), 4), [0.5, 1.0, 0.5, 0.25]);
    }
}
