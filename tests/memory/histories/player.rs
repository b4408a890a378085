//! One thread's part in a history: long-lived small blocks among large temporaries, with work on them.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{Buffer, Device, Error, Result, Source, Stream};

use super::audit::{Footprint, Log};
use crate::support::MIB;

#[derive(Clone, Copy)]
pub struct Shape {
    /// The limit at the start, and the most that it becomes.
    pub limit: usize,
    pub steps: usize,
    pub threads: usize,
}

struct Kept {
    buffer: Buffer<u8>,
    footprint: Footprint,
    /// What its first byte was set to.
    tag: u8,
}

pub struct Player<'a> {
    log: &'a Log,
    shape: Shape,
    moves_limit: bool,
    random: Rng,
    streams: [Stream; 2],
    temporaries: Vec<Kept>,
    survivors: Vec<Kept>,
}

impl<'a> Player<'a> {
    pub fn new(device: &Device, log: &'a Log, shape: Shape, number: usize, random: Rng) -> Result<Self> {
        let (streams, moves_limit) = ([device.stream()?, device.stream()?], number == 0);
        Ok(Self { log, shape, moves_limit, random, streams, temporaries: Vec::new(), survivors: Vec::new() })
    }

    /// Returns the survivors, which are all from the caching allocator.
    pub fn play(mut self) -> Result<Vec<Buffer<u8>>> {
        (0..self.shape.steps).try_for_each(|_| self.step())?;
        std::mem::take(&mut self.temporaries).into_iter().try_for_each(|kept| self.discard(kept))?;
        Ok(self.survivors.into_iter().map(|kept| kept.buffer).collect())
    }

    fn step(&mut self) -> Result<()> {
        let (device, limit) = (self.streams[0].device().clone(), self.shape.limit);
        let stream = self.streams[self.random.usize(..2)].clone();
        match self.random.u32(..200) {
            0..30 => {
                let bytes = self.size(1, 4 * MIB);
                let kept = self.allocate(&stream, Source::Caching, bytes)?;
                self.survivors.extend(kept);
            }
            30..100 => {
                let bytes = if self.random.bool() { self.size(1, limit / 2) } else { self.size(limit / 64, limit / 2) };
                let source = [Source::Plain, Source::DriverPool].get(self.random.usize(..12)).copied();
                let kept = self.allocate(&stream, source.unwrap_or(Source::Caching), bytes)?;
                self.temporaries.extend(kept);
            }
            100..104 if self.shape.threads == 1 => {
                // The most that the promise covers, so that no slack can hide.
                let room = self.log.room();
                let kept = (room > 0).then(|| self.allocate(&stream, Source::Caching, room)).transpose()?;
                kept.flatten().map_or(Ok(()), |kept| self.discard(kept))?;
            }
            104..180 if !self.temporaries.is_empty() => {
                let kept = self.temporaries.swap_remove(self.random.usize(..self.temporaries.len()));
                self.discard(kept)?;
            }
            180..188 if !self.survivors.is_empty() => {
                let kept = self.survivors.swap_remove(self.random.usize(..self.survivors.len()));
                self.discard(kept)?;
            }
            188..192 => stream.sleep(Duration::from_micros(self.random.u64(..2000)))?,
            192..195 if self.moves_limit => {
                let lowered = self.size(limit / 16, limit);
                self.log.set_limit(&device, if self.random.bool() { limit } else { lowered })?;
            }
            195 => _ = device.trim()?,
            196 => self.streams[self.random.usize(..2)] = device.stream()?,
            _ => {}
        }
        Ok(())
    }

    /// As likely in one power of two as in another.
    fn size(&mut self, least: usize, most: usize) -> usize {
        (least as f64 * (most as f64 / least as f64).powf(self.random.f64())) as usize
    }

    fn allocate(&mut self, stream: &Stream, source: Source, bytes: usize) -> Result<Option<Kept>> {
        match self.log.allocate(stream, source, bytes) {
            Ok((mut buffer, footprint)) => {
                let tag = self.random.u8(..);
                stream.fill(&mut buffer.view_mut(..1)?, tag)?;
                Ok(Some(Kept { buffer, footprint, tag }))
            }
            Err(Error::OutOfMemory { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Some blocks go with work still on them, and the others show that their memory stayed theirs.
    fn discard(&mut self, Kept { mut buffer, footprint, tag }: Kept) -> Result<()> {
        let stream = &self.streams[self.random.usize(..2)];
        match self.random.u32(..4) {
            0 => assert_eq!(stream.download(&buffer.view(..1)?)?, [tag]),
            1 => {}
            _ => stream.fill(&mut buffer.view_mut(..1)?, !tag)?,
        }
        self.log.drop(buffer, footprint);
        Ok(())
    }
}
