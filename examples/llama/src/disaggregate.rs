//! Prefilling in one process, and decoding in another.
//!
//! The two share a socket. The prefilling process says that it is ready, and is sent the prompts as JSON, after its length.
//! From then on the socket is a [`Link`], over which it lends each prompt's pages, layer by layer, and then its logits.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result, anyhow};
use tidegate::{AllocOptions, Link, SharedSlice, Source, Stream, ViewMut, bf16};

use crate::cache::Cache;
use crate::model::Model;

/// The decoding process's handle on the one that prefills.
#[derive(Debug)]
pub struct Prefiller {
    child: Child,
    socket: UnixStream,
    /// Freeing its pinned memory waits for the device, so it is kept until the decoding is over.
    link: Option<Link>,
}

impl Prefiller {
    /// Starts a command that calls [`serve`].
    pub fn spawn(mut command: Command) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let child = command.stdin(OwnedFd::from(theirs)).spawn().context("cannot start the prefilling process")?;
        Ok(Self { child, socket, link: None })
    }

    /// Waits until it has loaded its model.
    pub fn ready(mut self) -> Result<Self> {
        self.socket.read_exact(&mut [0]).map_err(|_| self.exit_error())?;
        Ok(self)
    }

    /// Waits for it to exit, once its socket has closed.
    fn exit_error(&mut self) -> anyhow::Error {
        self.child.wait().map_or_else(Into::into, |status| anyhow!("the prefilling process has ended with {status}"))
    }

    /// Fills each prompt's pages and its row of logits with what the other process computes.
    pub(crate) async fn prefill(
        &mut self,
        stream: &Stream,
        prompts: &[Vec<u32>],
        cache: &mut Cache,
        logits: Vec<ViewMut<'_, f32>>,
    ) -> Result<()> {
        let json = serde_json::to_vec(prompts)?;
        self.socket.write_all(&[&json.len().to_le_bytes(), &json[..]].concat()).map_err(|_| self.exit_error())?;
        let link = self.link.insert(Link::new(stream.device(), self.socket.try_clone()?)?);
        for (pages, mut row) in cache.pages.iter().zip(logits) {
            for layer in &mut cache.layers {
                stream.scatter_to_set(
                    &link.receive_async::<SharedSlice<bf16>>().await?,
                    layer.catch_up(stream)?,
                    pages,
                )?;
            }
            stream.copy(&link.receive_async::<SharedSlice<f32>>().await?, &mut row)?;
        }
        Ok(stream.synchronize_async().await?)
    }
}

impl Drop for Prefiller {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// The prefilling process. Its socket is its standard input.
pub fn serve(model: &Model) -> Result<()> {
    let (stream, shareable) = (&model.stream, AllocOptions::new().source(Source::Shareable));
    let (mut socket, mut len) = (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), [0; _]);
    stream.synchronize()?;
    socket.write_all(&[0])?;
    socket.read_exact(&mut len).context("the decoding process sent no prompts")?;
    let prompts: Vec<Vec<u32>> =
        serde_json::from_reader(BufReader::new((&socket).take(usize::from_le_bytes(len) as u64)))?;
    let (link, export) = (Link::new(stream.device(), socket)?, stream.device().stream()?);

    let lengths = Vec::from_iter(prompts.iter().map(Vec::len));
    let (mut cache, mut last_loan) = (Cache::new(stream, &model.config, &lengths)?, None);
    cache.grow(stream, lengths)?;
    for (sequence, prompt) in prompts.iter().enumerate() {
        let pages = cache.pages[sequence].clone();
        let layer_len = pages.len() * cache.page_len;
        let mut layers = export.alloc_with(model.config.layers * layer_len, shareable)?.into_chunks(layer_len)?;
        let mut logits = stream.alloc_with(model.logits_len(), shareable)?;
        model.prefill(&mut cache, sequence, prompt, &mut logits, &mut |layer| {
            let mut gathered = layers.remove(0);
            export.gather_from_set(layer, &pages, &mut gathered)?;
            // The memory stays for as long as the other process needs it.
            link.lend(&export, gathered).map(drop).map_err(Into::into)
        })?;
        last_loan = Some(link.lend(stream, logits)?);
    }
    Ok(last_loan.iter().try_for_each(|loan| loan.wait())?)
}
