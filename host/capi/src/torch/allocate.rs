//! A request's way to a block: from the cache, from a private pool, and when memory has run out.

#![forbid(unsafe_code)]

use tidegate::__private::{BarePiece, Extent, Insides, Reuse, SizeClass};
use tidegate::{DeviceAddress, Error, Stream};

use super::allocator::{Allocator, Receipt};
use super::books::{Block, Books};
use super::history::{self, Action, Note};
use super::pool::{Kind, Memory};
use super::types::{PoolId, StreamName};
use super::{settings, sharing};
use crate::failure::{Failure, Result, Status};

#[derive(Clone, Copy)]
struct Request {
    requested: usize,
    bytes: usize,
    stream: StreamName,
}

impl Request {
    #[inline]
    fn block(self, memory: Extent, pool: PoolId, kind: Kind) -> Block {
        Block { memory, requested: self.requested, pool, kind, note: Note::current() }
    }

    #[inline(always)]
    fn served_by(self, piece: BarePiece, books: &mut Books) -> Receipt {
        let (memory, kind) =
            (piece.extent(), Kind { stream: self.stream.handle, class: SizeClass::of(self.bytes), piece: None });
        books.enter(self.block(memory, PoolId::SHARED, kind), Some(piece));
        Receipt::new(books, memory)
    }
}

impl Allocator {
    /// `requested` is not zero. `reclaim` has PyTorch free what other processes have finished with.
    #[inline]
    pub fn allocate(&self, requested: usize, stream: StreamName, reclaim: impl Fn()) -> Result<Receipt> {
        let request = Request { requested, bytes: settings::rounded(requested), stream };
        let mut books = self.books();
        if !books.waiting.is_empty() {
            self.complete_some(books);
            books = self.books();
        }
        let (pool, lasting) = (books.routes.pool_for(self.device, stream.handle), self.lasting(&mut books, stream));
        if pool.is_none()
            && let Some(piece) = lasting.and_then(|stream| BarePiece::cached(stream, request.bytes, Reuse::AsInPyTorch))
        {
            return Ok(request.served_by(piece, &mut books));
        }
        drop(books);
        self.allocate_slowly(request, pool, lasting, reclaim)
    }

    #[inline(never)]
    fn allocate_slowly(
        &self,
        request: Request,
        pool: Option<PoolId>,
        lasting: Option<&Stream>,
        reclaim: impl Fn(),
    ) -> Result<Receipt> {
        let _capture = self.hush_if_captured(request.stream);
        let attempt = || {
            if sharing::has_sent() {
                reclaim();
            }
            pool.map_or_else(|| self.allocate_shared(request, lasting), |pool| self.allocate_in(pool, request))
        };
        match attempt() {
            Err(failure) if failure.status == Status::OutOfMemory => self.retry(request, pool, attempt),
            outcome => outcome,
        }
    }

    fn allocate_shared(&self, request: Request, lasting: Option<&Stream>) -> Result<Receipt> {
        let reserved = self.books().stats.reserved.bytes.all.current;
        let piece = self.take_piece(lasting, request.stream, request.bytes)?;
        if self.books().stats.reserved.bytes.all.current > reserved {
            // The block is good whatever becomes of this, and a fault will show again.
            _ = self.collect_garbage();
        }
        Ok(request.served_by(piece, &mut self.books()))
    }

    fn allocate_in(&self, id: PoolId, request: Request) -> Result<Receipt> {
        if let Some(receipt) = Self::take_from(&mut self.books(), id, request) {
            return Ok(receipt);
        }
        self.complete_all();
        let mut books = self.books();
        books.complete_in_capture(request.stream.handle);
        if let Some(receipt) = Self::take_from(&mut books, id, request) {
            return Ok(receipt);
        }
        let pool = books.pool(id)?;
        let (bytes, supplier) = (pool.piece_for(request.bytes), pool.supplier.clone());
        drop(books);

        let memory = match supplier {
            Some(supplier) => supplier.supply(bytes).ok_or_else(|| {
                Failure::out_of_memory(format!("the pool's own allocator did not give {bytes} bytes"))
            })?,
            None => {
                let buffer = self.idle_stream.alloc(bytes).map_err(|error| match error {
                    // The only memory left is behind work that a capture keeps us from waiting for.
                    Error::Capturing { .. } => Insides(self.device).refusal(bytes),
                    error => error,
                })?;
                self.idle_stream.synchronize().map(|()| Memory::Cached(buffer))?
            }
        };
        let mut books = self.books();
        books.add_piece(
            id,
            memory,
            request.stream.handle,
            SizeClass::of(request.bytes),
            self.device.info().virtual_memory,
        );
        Ok(Self::take_from(&mut books, id, request).expect("the new piece serves the request"))
    }

    fn take_from(books: &mut Books, id: PoolId, request: Request) -> Option<Receipt> {
        let (memory, kind) = books.pools.get_mut(&id)?.take(request.bytes, request.stream.handle)?;
        books.enter(request.block(memory, id, kind), None);
        Some(Receipt::new(books, memory))
    }

    /// The library has done all that it can. What is left is the memory of dead pools, and for a supplier, the cache.
    #[cold]
    fn retry(
        &self,
        request: Request,
        pool: Option<PoolId>,
        attempt: impl FnOnce() -> Result<Receipt>,
    ) -> Result<Receipt> {
        if pool.is_none() {
            let mut books = self.books();
            let lenders: Vec<_> = books.pools.iter().filter(|(_, pool)| pool.lends).map(|(&id, _)| id).collect();
            if let Some(receipt) = lenders.into_iter().find_map(|id| Self::take_from(&mut books, id, request)) {
                return Ok(receipt);
            }
        }
        self.books().stats.counters.retries += 1;
        self.release_pools(PoolId::SHARED)?;
        if pool.is_some_and(|id| self.books().pools.get(&id).is_some_and(|pool| pool.supplier.is_some())) {
            self.release_cache(usize::MAX)?;
        }
        attempt().inspect_err(|failure| {
            if failure.status == Status::OutOfMemory {
                // PyTorch's history has the device's free bytes in place of an address.
                let free = DeviceAddress::new(self.device.free_memory().unwrap_or(0) as u64);
                let (asked, mut books) = (Extent { start: free, bytes: request.bytes }, self.books());
                books.stats.counters.refusals += 1;
                history::record(
                    Action::OutOfMemory,
                    books.device,
                    asked,
                    request.stream.handle,
                    pool.unwrap_or_default(),
                    &Note::current(),
                );
            }
        })
    }
}
