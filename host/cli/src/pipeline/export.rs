//! The export itself: fake attention writes each layer of a cache, and a copy takes it to the host.

use std::sync::mpsc;
use std::time::Duration;
use std::{panic, thread};

use tidegate::{
    AllocOptions, Buffer, CapturedGraph, ContextProgress, Device, PinnedBuffer, ProgressRecorder, Result, Source,
    Stream,
};

use super::cache::{self, POISON, value_of};
use super::timing::{Timed, Tracks};
use super::workload::Workload;

/// Everything that a run needs, made beforehand so that making it is not timed.
pub struct Pipeline {
    pub workload: Workload,
    pub compute_stream: Stream,
    pub copy_stream: Stream,
    /// A graph has no timed events, so this follows its layers and times them.
    pub timing_stream: Stream,
    /// One allocation, in parts that are tracked apart: copying one layer does not wait for the next.
    pub cache: Vec<Buffer<u8>>,
    exported: Vec<PinnedBuffer<u8>>,
    pub graph: Option<CapturedGraph>,
}

impl Pipeline {
    pub fn new(device: &Device, workload: Workload) -> Result<Self> {
        let (whole, layer) = (workload.cache_size().get(), workload.layer_size.get());
        let (compute_stream, copy_stream, timing_stream) = (device.stream()?, device.stream()?, device.stream()?);
        let source = if workload.processes > 1 { Source::Shareable } else { Source::Caching };
        let cache = compute_stream.alloc_with(whole, AllocOptions::new().source(source))?.into_chunks(layer)?;
        let exported = device.alloc_pinned(whole)?.into_chunks(layer)?;
        let mut pipeline = Self { workload, compute_stream, copy_stream, timing_stream, cache, exported, graph: None };
        if workload.graph {
            pipeline.graph = Some(pipeline.capture()?);
        }
        // A first pass fills the pool of events and touches every page.
        pipeline.overlapped(Duration::ZERO)?;
        Ok(pipeline)
    }

    /// Copies each layer while later ones compute, and checks every byte.
    pub fn run_overlapped(&mut self) -> anyhow::Result<Tracks> {
        self.poison()?;
        let tracks = self.overlapped(self.workload.compute)?;
        cache::check(&self.exported, "overlapped").map(|()| tracks)
    }

    /// Copies each layer before the next computes, and checks every byte.
    pub fn run_serial(&mut self) -> anyhow::Result<Tracks> {
        self.poison()?;
        let (stream, compute) = (&self.compute_stream, self.workload.compute);
        let (mut kernels, mut copies) = (Vec::new(), Vec::new());
        for (layer, (part, to)) in self.cache.iter_mut().zip(&mut self.exported).enumerate() {
            kernels.push(Timed::on(stream, || stream.fake_attention(part, value_of(layer), compute))?);
            copies.push(Timed::on(stream, || stream.copy(part, to))?);
        }
        let tracks = Tracks::measure(&kernels, &copies)?;
        cache::check(&self.exported, "serial").map(|()| tracks)
    }

    fn capture(&mut self) -> Result<CapturedGraph> {
        let (mut recorder, _) = ContextProgress::pair(self.compute_stream.device(), self.cache.len());
        let (graph, ()) = self.compute_stream.capture(|stream| {
            self.cache.iter_mut().enumerate().try_for_each(|(layer, part)| {
                stream.fake_attention(part, value_of(layer), self.workload.compute)?;
                recorder.record(layer, stream)
            })
        })?;
        Ok(graph)
    }

    /// A graph's layers take the time that they were captured with.
    fn overlapped(&mut self, compute: Duration) -> Result<Tracks> {
        let Self { compute_stream, copy_stream, timing_stream, cache, exported, graph, .. } = self;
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
        let (compute_stream, parts, progress) = (&*compute_stream, cache.iter_mut(), &progress);
        // It owns `lend`, so that the exporter stops when this does, even on an error.
        let launch = move || -> Result<Vec<Timed>> {
            if let Some(graph) = graph {
                parts.for_each(|part| _ = lend.send(part));
                return replay(compute_stream, timing_stream, graph, &mut recorder, progress);
            }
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

    pub fn poison(&mut self) -> Result<()> {
        cache::poison(&mut self.exported)?;
        self.cache.iter_mut().try_for_each(|layer| self.compute_stream.fill(layer, POISON))?;
        self.compute_stream.synchronize()
    }
}

/// Replays the graph on `stream`, and times its layers on `timing_stream`.
pub fn replay(
    stream: &Stream,
    timing_stream: &Stream,
    graph: &CapturedGraph,
    recorder: &mut ProgressRecorder,
    progress: &ContextProgress,
) -> Result<Vec<Timed>> {
    let mut events = vec![stream.record_timed_event()?];
    stream.replay_pass(graph, recorder)?;
    for layer in 0..progress.layer_count() {
        progress.wait_on(layer, timing_stream)?;
        events.push(timing_stream.record_timed_event()?);
    }
    Ok(Timed::between(&events))
}

#[cfg(test)]
mod tests {
    use tidegate::DriverCall;

    use super::*;
    use crate::units::Bytes;

    fn pipeline(graph: bool) -> Pipeline {
        let workload = Workload { layers: 3, layer_size: Bytes(10_001), compute: Duration::ZERO, graph, processes: 1 };
        Pipeline::new(&Device::simulated().unwrap(), workload).unwrap()
    }

    #[test]
    fn one_wrong_byte_is_found_wherever_it_is() {
        for offset in [0, 4096, 10_000] {
            let mut pipeline = pipeline(false);
            pipeline.run_overlapped().unwrap();
            pipeline.exported[2].write().unwrap()[offset] = 9;
            let message = cache::check(&pipeline.exported, "overlapped").unwrap_err().to_string();
            assert_eq!(message, format!("the overlapped run exported layer 2 wrongly: byte {offset} is 9, not 3"));
        }
    }

    /// A stream that is dropped while busy is polled in the background, which moves simulated time on.
    #[test]
    fn a_run_makes_no_stream() {
        let mut pipeline = pipeline(true);
        let device = pipeline.compute_stream.device().clone();
        let before = device.driver_calls();
        pipeline.run_overlapped().unwrap();
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::CreateStream), 0);
    }

    #[test]
    fn a_run_cannot_pass_on_what_the_run_before_it_left() {
        let mut pipeline = pipeline(false);
        pipeline.run_serial().unwrap();
        pipeline.poison().unwrap();
        let message = cache::check(&pipeline.exported, "serial").unwrap_err().to_string();
        assert!(message.ends_with("layer 0 wrongly: byte 0 is 0, not 1"), "{message}");
        assert_eq!(pipeline.copy_stream.download(&pipeline.cache[0]).unwrap(), [POISON; 10_001]);
    }
}
