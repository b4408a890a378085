//! One device's allocator, and its streams. Whatever calls the library is a method of this, and runs outside the books' lock.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};

use tidegate::__private::{BarePiece, Extent, Hush, Insides, Observer, QuickGuard, QuickMutex, Reuse, SizeClass};
use tidegate::{Device, DeviceAddress, Error, Stream};

use super::books::Books;
use super::routes::{Capture, Filter};
use super::segments::Label;
use super::settings::FIRST_FRACTION;
use super::types::{PoolId, StreamName, default_stream, lock};
use crate::devices::{self, MAX_DEVICES};
use crate::failure::Result;

static ALLOCATORS: [OnceLock<&Allocator>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];

/// No device from this number on is open.
static END: AtomicUsize = AtomicUsize::new(0);

/// A block that has come or gone, and the device's totals after it, for PyTorch's profiler.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Receipt {
    address: DeviceAddress,
    bytes: usize,
    allocated: usize,
    reserved: usize,
    device: c_int,
}

impl Receipt {
    #[inline]
    pub fn new(books: &Books, Extent { start: address, bytes }: Extent) -> Self {
        let [allocated, reserved] =
            [&books.stats.allocated, &books.stats.reserved].map(|it| it.bytes.all.current as usize);
        Self { address, bytes, allocated, reserved, device: books.device }
    }
}

pub struct Allocator {
    pub device: &'static Device,
    books: QuickMutex<Books>,
    /// It is given no work, so what is allocated on it is idle. A pool's pieces must be, as their stream may be under capture.
    pub idle_stream: Stream,
    /// Its work is that of the whole device.
    pub any_stream: Stream,
}

impl Allocator {
    /// Opens the device if need be, which gives it a CUDA context.
    #[inline]
    pub fn of(number: c_int) -> Result<&'static Self> {
        Self::if_open(number).map_or_else(|| Self::open(number), Ok)
    }

    #[inline]
    pub fn if_open(number: c_int) -> Option<&'static Self> {
        ALLOCATORS.get(usize::try_from(number).ok()?)?.get().copied().filter(|_| !devices::are_inherited())
    }

    /// A forked child has none, since a thread that it lacks may hold their locks.
    #[inline]
    pub fn opened() -> impl Iterator<Item = &'static Self> {
        ALLOCATORS[..if devices::are_inherited() { 0 } else { END.load(SeqCst) }]
            .iter()
            .filter_map(|it| it.get().copied())
    }

    #[cold]
    fn open(number: c_int) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        if devices::are_inherited() {
            return Err(Error::Forked.into());
        }
        let (device, _opening) = (devices::get(number)?, lock(&OPENING));
        if let Some(allocator) = Self::if_open(number) {
            return Ok(allocator);
        }
        let total = device.info().total_bytes;
        let limit = device.memory_stats().limit_bytes.map_or(total, |limit| limit.min(total));
        let is_tighter = |fraction: &&f64| **fraction < limit as f64 / total as f64;
        if let Some(&fraction) = FIRST_FRACTION.get().filter(is_tighter) {
            devices::limit_to_fraction(number, fraction)?;
        }
        let (mut books, idle_stream) = (Books::new(number, device), device.stream()?);
        books.streams.insert(default_stream(), Box::leak(Box::new(device.default_stream())));
        let allocator =
            Self { device, books: QuickMutex::new(books), idle_stream, any_stream: Insides(device).any_stream() };
        // It is found only once the library reports to it.
        let allocator: &'static Self = Box::leak(Box::new(allocator));
        Insides(device).observe(allocator)?;
        END.fetch_max(number as usize + 1, SeqCst);
        Ok(ALLOCATORS[number as usize].get_or_init(|| allocator))
    }

    #[inline]
    pub fn books(&self) -> QuickGuard<'_, Books> {
        self.books.lock()
    }

    /// A stream that will never be destroyed gets events of its own, and costs no driver call to recognise.
    #[inline]
    pub fn lasting(&self, books: &mut Books, name: StreamName) -> Option<&'static Stream> {
        books.streams.get(&name.handle).copied().or_else(|| {
            // SAFETY: the stream is one of PyTorch's on this device, and the default one is known already.
            let adopt = || &*Box::leak(Box::new(unsafe { Insides(self.device).adopt_for_good(name.handle) }));
            name.is_lasting.then(|| *books.streams.entry(name.handle).or_insert_with(adopt))
        })
    }

    #[inline]
    pub fn on<R>(
        &self,
        lasting: Option<&Stream>,
        name: StreamName,
        work: impl FnOnce(&Stream) -> tidegate::Result<R>,
    ) -> tidegate::Result<R> {
        match lasting {
            Some(stream) => work(stream),
            // SAFETY: a stream is alive during the call that names it.
            None => unsafe { self.device.with_foreign_stream(name.handle, work) },
        }
    }

    /// A piece of the cache, for a stream that may be under capture.
    pub fn take_piece(&self, lasting: Option<&Stream>, name: StreamName, bytes: usize) -> tidegate::Result<BarePiece> {
        let reuse = Reuse::AsInPyTorch;
        let take = |stream: &Stream| {
            BarePiece::cached(stream, bytes, reuse).map_or_else(|| BarePiece::allocate(stream, bytes, reuse), Ok)
        };
        match self.on(lasting, name, take) {
            Err(Error::Capturing { .. }) if lasting.is_none() => {
                // SAFETY: under this rule, an allocation gives its stream neither work nor events.
                take(&unsafe { Insides(self.device).captured_stream(name.handle) })
            }
            piece => piece,
        }
    }

    /// The library watches the streams that last. Any other can be asked about only in a call that names it.
    pub fn hush_if_captured(&self, name: StreamName) -> Option<Hush> {
        // SAFETY: a stream is alive during the call that names it.
        let is_captured = !name.is_lasting && unsafe { Insides(self.device).is_capturing(name.handle) };
        is_captured.then(|| Insides(self.device).hush())
    }

    /// Another library's stream cannot be told from others while it is under capture, so it then counts as all of them.
    pub fn with_stream(&self, name: StreamName, work: impl Fn(&Stream) -> tidegate::Result<()>) -> Result<()> {
        let lasting = self.lasting(&mut self.books(), name);
        match self.on(lasting, name, &work) {
            Err(Error::Capturing { .. }) => Ok(work(&self.any_stream)?),
            outcome => Ok(outcome?),
        }
    }

    /// Records an event behind the work that a stream has so far. One that came later would cover later work too, and
    /// for another library's stream, which may be gone by then, all the device's.
    pub fn mark(name: StreamName) {
        let Some(allocator) = Self::if_open(name.device) else { return };
        let lasting = allocator.lasting(&mut allocator.books(), name);
        _ = allocator.on(lasting, name, Stream::record_event);
    }

    /// Asks about the blocks that are waiting, until one has not finished.
    pub fn complete_some<'a>(&'a self, mut books: QuickGuard<'a, Books>) {
        while let Some((start, work)) = books.next_waiting() {
            drop(books);
            if !work.poll_over() {
                return;
            }
            books = self.books();
            books.complete_if_over(start);
        }
    }

    /// Asks about them all.
    pub fn complete_all(&self) {
        let waiting: Vec<_> =
            self.books().waiting.iter().map(|(&start, waiting)| (start, waiting.work.clone())).collect();
        let over = waiting.into_iter().filter(|(_, work)| work.poll_over());
        over.for_each(|(start, _)| self.books().complete_if_over(start));
    }

    /// Sends the requests that `filter` accepts to a pool. `captured` is the stream that a capture is about to begin on.
    pub fn begin_route(&self, id: PoolId, filter: Filter, captured: Option<StreamName>) -> Result<()> {
        let capture = captured.map(|stream| Capture::announce(self.device, stream));
        let mut books = self.books();
        books.routes.begin(self.device, id, filter, capture)?;
        books.pools.entry(id).or_default().users += 1;
        Ok(())
    }

    /// Lets `peer`'s kernels reach all of this device's memory, now and later.
    pub fn open_to(&self, peer: &'static Device) -> Result<()> {
        let mut books = self.books();
        if peer != self.device && !books.peers.contains(&peer) {
            for (memory, _) in books.segments.iter().filter(|(_, label)| label.supplied.is_none()) {
                // SAFETY: the library unmaps nothing before the books have been told.
                unsafe { Insides(peer).open_peer_memory(self.device, memory) }?;
            }
            books.peers.push(peer);
        }
        Ok(())
    }
}

impl Observer for Allocator {
    fn gained(&self, memory: Extent, class: SizeClass) -> tidegate::Result<()> {
        let mut books = self.books();
        books.relabel(memory, Some(Label::shared(class)));
        // SAFETY: the library is waiting for this call.
        books.peers.iter().try_for_each(|peer| unsafe { Insides(peer).open_peer_memory(self.device, memory) })
    }

    fn losing(&self, memory: Extent) {
        self.books().relabel(memory, None);
    }
}
