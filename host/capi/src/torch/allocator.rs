//! One device's allocator, and how it knows PyTorch's streams. Whatever may block or map memory is a method of this, and
//! runs outside the lock of its [`State`].

use std::ffi::c_int;

use once_cell::sync::OnceCell;
use tidegate::__private::{
    Extent, ForeignCapture, Observer, PageServer, QuickGuard, QuickMutex, SizeClass, captured_stream, is_capturing,
    observe_pages, open_peer_memory, permanent_stream, whole_device_stream, with_uncaptured_stream,
};
use tidegate::{Device, DeviceAddress, Error, Stream};

use super::routes::{Capture, Filter};
use super::segments::Label;
use super::settings;
use super::state::{BlockInfo, State};
use super::types::{PoolId, default_stream};
use crate::devices::{self, MAX_DEVICES};
use crate::failure::Result;
use crate::tensor::TorchStream;

static ALLOCATORS: [OnceCell<&Allocator>; MAX_DEVICES] = [const { OnceCell::new() }; MAX_DEVICES];

pub struct Allocator {
    pub device: &'static Device,
    state: QuickMutex<State>,
    /// It is given no work, so what is allocated on it is idle. A pool's pieces must be, as their stream may be under capture.
    pub idle_stream: Stream,
    /// Stands for the work of all the device's streams.
    pub whole_device: Stream,
    /// It starts when a tensor is first sent.
    pub page_server: OnceCell<PageServer>,
}

impl Allocator {
    /// Opens the device if need be, which gives it a CUDA context.
    #[inline]
    pub fn of(number: c_int) -> Result<&'static Self> {
        Self::if_open(number).map_or_else(|| Self::open(number), Ok)
    }

    #[inline]
    pub fn if_open(number: c_int) -> Option<&'static Self> {
        Self::slots().get(usize::try_from(number).ok()?)?.get().copied()
    }

    #[inline]
    pub fn opened() -> impl Iterator<Item = &'static Self> {
        Self::slots().iter().filter_map(|slot| slot.get().copied())
    }

    /// The segment of any device that `address` lies in.
    pub fn find_segment(address: DeviceAddress) -> Option<(&'static Self, Extent, Label)> {
        Self::opened().find_map(|allocator| {
            let (segment, label) = allocator.state().segments.around(address)?;
            Some((allocator, segment, label))
        })
    }

    /// The tensor of any device that starts here, with that device's state.
    pub fn find_tensor(start: DeviceAddress) -> Option<(QuickGuard<'static, State>, BlockInfo)> {
        Self::opened().find_map(|allocator| {
            let state = allocator.state();
            state.tensor_at(start, allocator.device).map(|block| (state, block))
        })
    }

    /// A forked child has none, since a thread that it lacks may hold their locks.
    #[inline]
    fn slots() -> &'static [OnceCell<&'static Self>] {
        if devices::are_inherited() { &[] } else { &ALLOCATORS }
    }

    #[cold]
    fn open(number: c_int) -> Result<&'static Self> {
        devices::refuse_child()?;
        let device = devices::get(number)?;
        let create = || {
            let present_fraction = budget(device) as f64 / device.info().total_bytes as f64;
            if let Some(fraction) = settings::memory_fraction().filter(|&fraction| fraction < present_fraction) {
                devices::limit_to_fraction(number, fraction)?;
            }
            let (mut state, idle_stream) = (State::new(number), device.stream()?);
            state.streams.insert(default_stream(), Box::leak(Box::new(device.default_stream())));
            let (state, whole_device) = (QuickMutex::new(state), whole_device_stream(device));
            let allocator =
                &*Box::leak(Box::new(Self { device, state, idle_stream, whole_device, page_server: OnceCell::new() }));
            Ok(observe_pages(device, allocator).map(|()| allocator)?)
        };
        ALLOCATORS[number as usize].get_or_try_init(create).copied()
    }

    #[inline]
    pub fn state(&self) -> QuickGuard<'_, State> {
        self.state.lock()
    }

    /// A stream that will never be destroyed gets events of its own, and costs no driver call to recognise.
    #[inline]
    pub fn permanent(&self, state: &mut State, stream: TorchStream) -> Option<&'static Stream> {
        state.streams.get(&stream.handle).copied().or_else(|| {
            // SAFETY: the stream is one of PyTorch's on this device, and the default one is known already.
            let adopt = || &*Box::leak(Box::new(unsafe { permanent_stream(self.device, stream.handle) }));
            stream.is_permanent.then(|| *state.streams.entry(stream.handle).or_insert_with(adopt))
        })
    }

    pub fn with_stream<R>(
        &self,
        stream: TorchStream,
        work: impl FnOnce(&Stream) -> tidegate::Result<R>,
    ) -> tidegate::Result<R> {
        let permanent = self.permanent(&mut self.state(), stream);
        match permanent {
            Some(stream) => work(stream),
            // SAFETY: a stream is alive during the call that names it.
            None => unsafe { with_uncaptured_stream(self.device, stream.handle, work) },
        }
    }

    /// Calls `allocate`, which must follow PyTorch's rule, for a stream that may be under capture.
    pub fn allocate_on<R>(
        &self,
        permanent: Option<&Stream>,
        TorchStream { handle, .. }: TorchStream,
        allocate: impl Fn(&Stream) -> tidegate::Result<R> + Copy,
    ) -> tidegate::Result<R> {
        if let Some(stream) = permanent {
            return allocate(stream);
        }
        // SAFETY: a stream is alive during the call that names it.
        match unsafe { with_uncaptured_stream(self.device, handle, allocate) } {
            // SAFETY: under PyTorch's rule, an allocation gives its stream neither work nor events.
            Err(Error::Capturing { .. }) => allocate(&unsafe { captured_stream(self.device, handle) }),
            outcome => outcome,
        }
    }

    /// The library itself sees a capture of a permanent stream. Any other can be asked about only in a call that names it.
    pub fn capture_of(&self, stream: TorchStream) -> Option<ForeignCapture> {
        // SAFETY: a stream is alive during the call that names it.
        let is_captured = !stream.is_permanent && unsafe { is_capturing(self.device, stream.handle) };
        is_captured.then(|| ForeignCapture::begin(self.device))
    }

    /// Asks the driver about pending frees, until one has not finished.
    pub fn complete_some<'a>(&'a self, mut state: QuickGuard<'a, State>) {
        while let Some((start, work)) = state.next_pending() {
            drop(state);
            if !work.poll_over() {
                return;
            }
            state = self.state();
            state.complete_if_over(start);
        }
    }

    /// Asks about them all.
    pub fn complete_all(&self) {
        let pending: Vec<_> = self.state().pending.iter().map(|(&start, free)| (start, free.work.clone())).collect();
        let over = pending.into_iter().filter(|(_, work)| work.poll_over());
        over.for_each(|(start, _)| self.state().complete_if_over(start));
    }

    /// Sends the requests that `filter` accepts to a pool. `captured` is the stream that a capture is about to begin on.
    pub fn begin_route(&self, id: PoolId, filter: Filter, captured: Option<TorchStream>) -> Result<()> {
        let capture = captured.map(|stream| Capture::announce(self.device, stream));
        let mut state = self.state();
        state.routes.begin(self.device, id, filter, capture)?;
        state.pools.entry(id).or_default().users += 1;
        Ok(())
    }

    /// Notes that a capture has begun, most likely of `current`.
    pub fn mark_capture(&self, current: TorchStream) {
        let capture = Capture::begun(self.device, current);
        self.state().routes.mark(capture);
    }

    /// Whether a request for `bytes`, which did not fit, counts as rejected.
    pub fn rejects(&self, bytes: usize) -> bool {
        settings::rejects() && self.device.memory_stats().held_bytes.saturating_add(bytes) > budget(self.device)
    }

    /// Lets `peer`'s kernels reach all of this device's memory, now and later.
    pub fn open_to(&self, peer: &'static Device) -> Result<()> {
        let mut state = self.state();
        if peer != self.device && !state.peers.contains(&peer) {
            for (memory, _) in state.segments.iter().filter(|(_, label)| label.custom.is_none()) {
                // SAFETY: the library unmaps nothing before `losing` has had this lock.
                unsafe { open_peer_memory(peer, self.device, memory) }?;
            }
            state.peers.push(peer);
        }
        Ok(())
    }
}

/// The device's limit, or its whole memory if that is less.
pub fn budget(device: &Device) -> usize {
    device.memory_stats().limit_bytes.unwrap_or(usize::MAX).min(device.info().total_bytes)
}

impl Observer for Allocator {
    fn gained(&self, memory: Extent, class: SizeClass) -> tidegate::Result<()> {
        let mut state = self.state();
        state.relabel(memory, Some(Label::shared(class)));
        // SAFETY: the library is waiting for this call.
        state.peers.iter().try_for_each(|peer| unsafe { open_peer_memory(peer, self.device, memory) })
    }

    fn losing(&self, memory: Extent) {
        self.state().relabel(memory, None);
    }

    fn moved(&self, from: Extent, to: Extent) -> tidegate::Result<()> {
        let mut state = self.state();
        // No memory comes from the driver, or goes to it.
        let counters = state.stats.counters;
        state.relabel(from, None);
        state.relabel(to, Some(Label::shared(SizeClass::Large)));
        state.stats.counters = counters;
        // SAFETY: the library is waiting for this call.
        state.peers.iter().try_for_each(|peer| unsafe { open_peer_memory(peer, self.device, to) })
    }
}
