//! The overlapped run between two processes: this one computes the layers, and lends each to the other.

use std::env;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use tidegate::{ContextProgress, Link, Loan, WaitMode};

use super::cache::value_of;
use super::consumer::{CANNOT_TALK, PASSES};
use super::export::{Pipeline, replay};
use super::timing::{Span, Timed, Track, Tracks, now};

const LONGEST_STALL: Duration = Duration::from_secs(60);

pub fn run(pipeline: &mut Pipeline) -> Result<Tracks> {
    let ((ours, theirs), device) = (UnixStream::pair().context(CANNOT_TALK)?, pipeline.compute_stream.device().clone());
    let mut child = Command::new(env::current_exe().context(CANNOT_TALK)?)
        .args(["pipeline-consumer", "--device", &device.id().to_string()])
        .args([pipeline.workload.layers, pipeline.workload.layer_size.get()].map(|number| number.to_string()))
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context(CANNOT_TALK)?;
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    let mut next_line = || lines.next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()));
    let outcome = Link::new(&device, ours).map_err(Error::from).and_then(|link| {
        (1..PASSES).try_for_each(|_| pass(pipeline, &link, &mut next_line).map(drop))?;
        pass(pipeline, &link, &mut next_line)
    });
    _ = child.kill();
    let output = child.wait_with_output().context(CANNOT_TALK)?;
    if let Err(error) = &outcome
        && (error.is::<io::Error>() || matches!(error.downcast_ref(), Some(tidegate::Error::PeerGone { .. })))
    {
        // Whatever else went wrong here followed from that.
        let (said, status) = (String::from_utf8_lossy(&output.stderr), output.status.to_string());
        bail!("the second process failed: {}", said.trim().strip_prefix("error: ").unwrap_or(&status));
    }
    outcome
}

fn pass(pipeline: &mut Pipeline, link: &Link, mut next_line: impl FnMut() -> io::Result<String>) -> Result<Tracks> {
    pipeline.poison()?;
    next_line()?;
    // The processes' times meet on the host's clock, so this one must learn at once when the card's has a known time.
    WaitMode::Spin.set_for_this_thread();
    let anchor = pipeline.compute_stream.record_timed_event()?;
    let anchored_at = anchor.synchronize().map(|()| now())?;
    WaitMode::default().set_for_this_thread();

    let (kernels, loans) = compute(pipeline, link)?;
    let copies: Vec<Span> = serde_json::from_str(&next_line()?).map_err(io::Error::from)?;
    for loan in loans {
        loan.wait().and_then(|()| Ok(loan.reclaim()?)).map(|part| pipeline.cache.push(part))?;
    }

    let origin = &kernels[0].start;
    let compute = kernels.iter().map(|kernel| kernel.span_since(origin)).collect::<tidegate::Result<Vec<_>>>()?;
    let started_at = anchored_at + origin.elapsed_since(&anchor)?;
    let since_start = |copy: &Span| copy.start.saturating_sub(started_at)..copy.end.saturating_sub(started_at);
    let is_simulated = pipeline.compute_stream.device().id().is_simulated();
    let copy = if is_simulated { on_one_clock(&compute, &copies) } else { copies.iter().map(since_start).collect() };
    Ok(Tracks { compute: Track(compute), copy: Track(copy) })
}

fn compute(pipeline: &mut Pipeline, link: &Link) -> tidegate::Result<(Vec<Timed>, Vec<Loan<u8>>)> {
    let Pipeline { compute_stream: stream, copy_stream, timing_stream, cache, graph, workload, .. } = pipeline;
    let (mut recorder, progress) = ContextProgress::pair(stream.device(), cache.len());
    link.send_progress(&mut recorder)?;
    if let Some(graph) = graph {
        // Simulated time moves on when the link's thread sees a layer finish, so the graph is held until its timing is queued.
        let stall = stream.device().id().is_simulated().then(|| stream.stall(LONGEST_STALL)).transpose()?;
        let kernels = replay(stream, timing_stream, graph, &mut recorder, &progress)?;
        drop(stall);
        let loans = cache.drain(..).map(|part| Ok(link.lend(copy_stream, part)?));
        return Ok((kernels, loans.collect::<tidegate::Result<_>>()?));
    }
    let layers = cache.drain(..).enumerate().map(|(layer, mut part)| {
        let kernel = Timed::on(stream, || stream.fake_attention(&mut part, value_of(layer), workload.compute))?;
        recorder.record(layer, stream)?;
        Ok((kernel, link.lend(stream, part)?))
    });
    layers.collect()
}

/// Each simulation has a clock of its own. As on one, a copy begins when its layer and the copy before it have ended.
fn on_one_clock(compute: &[Span], copies: &[Span]) -> Vec<Span> {
    let spans = compute.iter().zip(copies).scan(Duration::ZERO, |free_at, (layer, copy)| {
        let start = layer.end.max(*free_at);
        *free_at = start + (copy.end - copy.start);
        Some(start..*free_at)
    });
    spans.collect()
}
