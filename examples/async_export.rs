//! An inference server's export of KV pages, on a tokio runtime of one thread.
//!
//! A hundred requests arrive at once. Each takes pages from the cache, has its layers computed, and sends each layer's pages
//! to the host as soon as that layer has finished. No wait blocks the thread. Some clients hang up midway, and cancelling their
//! tasks is all that it takes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidegate::{Buffer, ContextProgress, Device, Result, Stream};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

const REQUESTS: usize = 100;
const LAYERS: usize = 6;
const PAGES_PER_LAYER: usize = 3;
const PAGE_LEN: usize = 1024;
/// The cache has room for this many requests, and the others wait for their pages.
const ADMITTED: usize = 40;
const COMPUTE: Duration = Duration::from_micros(20);

struct Server {
    compute: Stream,
    export: Stream,
    free_pages: Mutex<Vec<Buffer<u32>>>,
    admission: Semaphore,
}

/// A request's pages. They go back when it ends, however it does, even if its work is still queued.
struct Lease<'a> {
    server: &'a Server,
    pages: Vec<Buffer<u32>>,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.server.free_pages.lock().unwrap().append(&mut self.pages);
    }
}

fn value_of(request: usize, page: usize) -> u32 {
    (1000 * request + page) as u32
}

impl Server {
    fn new(device: &Device) -> Result<Self> {
        let compute = device.stream()?;
        let mut pages = compute.alloc(ADMITTED * LAYERS * PAGES_PER_LAYER * PAGE_LEN)?.into_chunks(PAGE_LEN)?;
        fastrand::shuffle(&mut pages);
        let export = device.stream()?;
        Ok(Self { compute, export, free_pages: Mutex::new(pages), admission: Semaphore::new(ADMITTED) })
    }

    fn lease(&self) -> Lease<'_> {
        Lease { server: self, pages: self.free_pages.lock().unwrap().drain(..LAYERS * PAGES_PER_LAYER).collect() }
    }

    /// Sends each layer's pages to `client`, one after another.
    async fn serve(&self, request: usize, client: mpsc::Sender<Vec<u32>>) -> Result<()> {
        let _admitted = self.admission.acquire().await;
        let (mut lease, device) = (self.lease(), self.compute.device());
        let (mut recorder, progress) = ContextProgress::pair(device, LAYERS);
        for (layer, pages) in lease.pages.chunks_mut(PAGES_PER_LAYER).enumerate() {
            for (number, page) in (layer * PAGES_PER_LAYER..).zip(pages) {
                self.compute.fake_attention(page, value_of(request, number), COMPUTE)?;
            }
            recorder.record(layer, &self.compute)?;
        }

        let mut pinned = device.alloc_pinned_async(PAGES_PER_LAYER * PAGE_LEN, None).await?;
        for (layer, pages) in lease.pages.chunks(PAGES_PER_LAYER).enumerate() {
            // Waiting here, and not on the export stream, keeps one request's layer from holding up another's.
            progress.wait_async(layer).await?;
            self.export.gather(pages, &mut pinned)?;
            _ = client.send(pinned.read_async().await?.to_vec()).await;
        }
        Ok(())
    }
}

/// Checks each layer that arrives, and returns whether it stayed for them all.
async fn client(server: Arc<Server>, request: usize) -> Result<bool> {
    let (sender, mut layers) = mpsc::channel(1);
    let handler = tokio::spawn(async move { server.serve(request, sender).await });
    let (wanted, mut received) = (if request % 5 == 4 { 1 + request % (LAYERS - 2) } else { LAYERS }, 0);
    while received < wanted
        && let Some(elements) = layers.recv().await
    {
        let expected =
            (0..elements.len()).map(|index| value_of(request, received * PAGES_PER_LAYER + index / PAGE_LEN));
        assert!(expected.eq(elements), "layer {received} of request {request} is wrong");
        received += 1;
    }
    if wanted < LAYERS {
        handler.abort();
    }
    match handler.await {
        Ok(outcome) => outcome?,
        Err(error) => assert!(error.is_cancelled(), "{error}"),
    }
    Ok(received == LAYERS)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = Device::from_env()?;
    let server = Arc::new(Server::new(&device)?);
    let clients: JoinSet<_> = (0..REQUESTS).map(|request| client(server.clone(), request)).collect();
    let stayed = clients.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    let finished = stayed.into_iter().filter(|&stayed| stayed).count();
    assert_eq!(finished, REQUESTS - REQUESTS / 5);

    drop(server);
    device.synchronize()?;
    assert_eq!((device.memory_stats().live_bytes, device.pinned_pool().stats().in_use_bytes), (0, 0));
    let cancelled = REQUESTS - finished;
    println!("on {device}: {finished} requests verified, {cancelled} cancelled midway, and nothing is live");
    Ok(())
}
