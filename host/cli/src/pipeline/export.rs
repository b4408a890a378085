//! The export itself: fake attention writes each layer of a cache, and a copy takes it to the host.

use std::sync::mpsc;
use std::time::Duration;
use std::{panic, thread};

use tidegate::{Buffer, ContextProgress, Device, PinnedBuffer, Result, Stream};

use super::error::Error;
use super::timing::{Timed, Tracks};
use super::workload::{Schedule, Workload};

/// What both ends hold before a run. No layer writes it, so a copy that is early or missing shows.
const POISON: u8 = 0;

/// Everything that a run needs, made beforehand so that making it is not timed.
pub struct Rig {
    workload: Workload,
    compute_stream: Stream,
    copy_stream: Stream,
    /// One allocation, in parts that are tracked apart: copying one layer does not wait for the next.
    cache: Vec<Buffer<u8>>,
    exported: Vec<PinnedBuffer<u8>>,
}

impl Rig {
    pub fn new(device: &Device, workload: Workload) -> Result<Self> {
        let (whole, layer) = (workload.cache_size().get(), workload.layer_size.get());
        let (compute_stream, copy_stream) = (device.stream()?, device.stream()?);
        let cache = compute_stream.alloc(whole)?.into_chunks(layer)?;
        let exported = device.alloc_pinned(whole)?.into_chunks(layer)?;
        let mut rig = Self { workload, compute_stream, copy_stream, cache, exported };
        // A first pass fills the pool of events and touches every page.
        rig.overlapped(Duration::ZERO)?;
        Ok(rig)
    }

    /// Exports the cache once, and checks every byte of it.
    pub fn run(&mut self, schedule: Schedule) -> Result<Tracks, Error> {
        self.poison()?;
        let tracks = match schedule {
            Schedule::Overlapped => self.overlapped(self.workload.compute),
            Schedule::Serial => self.serial(self.workload.compute),
        }?;
        self.check(schedule).map(|()| tracks)
    }

    fn overlapped(&mut self, compute: Duration) -> Result<Tracks> {
        let Self { compute_stream, copy_stream, cache, exported, .. } = self;
        let (mut recorder, progress) = ContextProgress::pair(compute_stream.device(), cache.len());
        // The channel lends each layer to the exporter; `progress` says when the GPU has written it.
        let (lend, lent) = mpsc::channel::<&Buffer<u8>>();

        let export = || -> Result<Vec<Timed>> {
            let layers = lent.into_iter().zip(exported).enumerate();
            let copies = layers.map(|(layer, (from, to))| {
                progress.wait_on(layer, copy_stream)?;
                Timed::on(copy_stream, || copy_stream.copy(from, to))
            });
            copies.collect()
        };
        let (compute_stream, parts) = (&*compute_stream, cache.iter_mut());
        // It owns `lend`, so that the exporter stops when this does, even on an error.
        let launch = move || -> Result<Vec<Timed>> {
            let kernels = parts.enumerate().map(|(layer, part)| {
                let kernel =
                    Timed::on(compute_stream, || compute_stream.fake_attention(part, value_of(layer), compute))?;
                recorder.record(layer, compute_stream)?;
                // This fails only if the exporter has, and its error is the one to report.
                _ = lend.send(part);
                Ok(kernel)
            });
            kernels.collect()
        };

        let (kernels, copies) = thread::scope(|scope| {
            let exporter = scope.spawn(export);
            (launch(), exporter.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        });
        Tracks::measure(&kernels?, &copies?)
    }

    fn serial(&mut self, compute: Duration) -> Result<Tracks> {
        let stream = &self.compute_stream;
        let (mut kernels, mut copies) = (Vec::new(), Vec::new());
        for (layer, (part, to)) in self.cache.iter_mut().zip(&mut self.exported).enumerate() {
            kernels.push(Timed::on(stream, || stream.fake_attention(part, value_of(layer), compute))?);
            copies.push(Timed::on(stream, || stream.copy(part, to))?);
        }
        Tracks::measure(&kernels, &copies)
    }

    fn poison(&mut self) -> Result<()> {
        for layer in &mut self.exported {
            layer.write()?.fill(POISON);
        }
        self.cache.iter_mut().try_for_each(|layer| self.compute_stream.fill(layer, POISON))?;
        self.compute_stream.synchronize()
    }

    fn check(&self, schedule: Schedule) -> Result<(), Error> {
        for (layer, exported) in self.exported.iter().enumerate() {
            let (bytes, expected) = (exported.read()?, value_of(layer));
            if let Some(offset) = first_other_than(expected, bytes) {
                return Err(Error::WrongByte { schedule, layer, offset, found: bytes[offset], expected });
            }
        }
        Ok(())
    }
}

/// What `layer` writes to each of its bytes.
fn value_of(layer: usize) -> u8 {
    POISON + 1 + (layer % usize::from(u8::MAX)) as u8
}

/// Compares a page at a time, which is `memcmp` and so is fast in any build.
fn first_other_than(value: u8, bytes: &[u8]) -> Option<usize> {
    let page = [value; 4096];
    let start = page.len() * bytes.chunks(page.len()).position(|chunk| *chunk != page[..chunk.len()])?;
    bytes[start..].iter().position(|&byte| byte != value).map(|offset| start + offset)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Bytes;

    fn rig() -> Rig {
        let workload = Workload { layers: 3, layer_size: Bytes(10_001), compute: Duration::ZERO };
        Rig::new(&Device::simulated().unwrap(), workload).unwrap()
    }

    #[test]
    fn one_wrong_byte_is_found_wherever_it_is() {
        for offset in [0, 4096, 10_000] {
            let mut rig = rig();
            rig.run(Schedule::Overlapped).unwrap();
            rig.exported[2].write().unwrap()[offset] = 9;
            let message = rig.check(Schedule::Overlapped).unwrap_err().to_string();
            assert_eq!(message, format!("the overlapped run exported layer 2 wrongly: byte {offset} is 9, not 3"));
        }
    }

    #[test]
    fn a_run_cannot_pass_on_what_the_run_before_it_left() {
        let mut rig = rig();
        rig.run(Schedule::Serial).unwrap();
        rig.poison().unwrap();
        assert!(matches!(rig.check(Schedule::Serial), Err(Error::WrongByte { layer: 0, found: POISON, .. })));
        assert_eq!(rig.copy_stream.download(&rig.cache[0]).unwrap(), [POISON; 10_001]);
    }
}
