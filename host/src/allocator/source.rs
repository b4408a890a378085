//! The sources of device memory that a user can name.

/// Where a buffer's device memory comes from. The device's limit covers them all.
///
/// ```
/// use tidegate::{AllocOptions, Source};
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let buffer = stream.alloc_with::<f32>(1000, AllocOptions::new().source(Source::DriverPool))?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// tidegate's caching allocator. It places blocks by best fit, except that a block may take the place of one of its size
    /// that was dropped lately, and that one of over 1 MiB goes where it went when the same blocks were last live.
    ///
    /// A new block's pages are a half of it, a quarter, and so on. A request that fits no free run of pages splits an idle
    /// one, if that gives it a hole. It stitches free pages together if the hole's pages are busy, if there is no room to grow,
    /// or if growing would exceed the peak of the live bytes by a twenty-fourth and 8 MiB. Otherwise the cache grows, and gives
    /// back idle pages to stay within an eleventh and 16 MiB of that peak.
    ///
    /// On a device without virtual memory it takes plain segments, whose holes cannot move. Before it adds one, it frees
    /// idle ones until it holds at most twice the peak of the live bytes, or 32 MiB, and waits up to 100 ms for those
    /// frees. So only a stalled stream, or a live block in each segment, makes it hold more.
    #[default]
    Caching,
    /// The device's current driver pool, in stream order, as `cudaMallocAsync` uses. If the pool
    /// cannot serve, a plain allocation does.
    DriverPool,
    /// A plain allocation, as from `cudaMalloc`, for libraries that need one. It is slow to make,
    /// and is freed in the background.
    Plain,
    /// One that a [`Link`](crate::Link) can give another process. It is whole pages of 2 MiB, and an allocation of its
    /// own, so sharing it exposes no neighbour. It is slow to make, so keep it.
    Shareable,
}
