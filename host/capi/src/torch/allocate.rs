//! A request's way to a block: from the cache, from a private pool, and when memory has run out.

#![forbid(unsafe_code)]

use tidegate::__private::{Extent, Insides, SizeClass};
use tidegate::{DeviceAddress, Error, Stream};

use super::allocator::{Allocator, Receipt};
use super::books::{Block, Books};
use super::history::{self, Action, Note};
use super::pool::{Kind, Memory};
use super::types::{PoolId, StreamName};
use crate::failure::{Failure, Result, Status};

/// PyTorch rounds every size up to this, and its figures show it.
const LEAST_BLOCK: usize = 512;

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
}

impl Allocator {
    /// `requested` is not zero. `reclaim` has PyTorch free what other processes have finished with.
    #[inline]
    pub fn allocate(&self, requested: usize, stream: StreamName, reclaim: impl FnOnce()) -> Result<Receipt> {
        let request =
            Request { requested, bytes: requested.min(isize::MAX as usize).next_multiple_of(LEAST_BLOCK), stream };
        let mut books = self.books();
        let (pool, lasting) = (books.routes.pool_for(self.device, stream.handle), self.lasting(&mut books, stream));
        if books.waiting.is_empty() {
            drop(books)
        } else {
            self.complete_some(books)
        }

        let attempt = || match pool {
            None => self.allocate_shared(request, lasting),
            Some(pool) => self.allocate_in(pool, request),
        };
        match attempt() {
            Err(failure) if failure.status == Status::OutOfMemory => self.retry(request, pool, reclaim, attempt),
            outcome => outcome,
        }
    }

    #[inline]
    fn allocate_shared(&self, request: Request, lasting: Option<&Stream>) -> Result<Receipt> {
        let Request { bytes, stream, .. } = request;
        let buffer = self.on(lasting, stream, |stream| self.buffer_on(stream, bytes))?;
        let (memory, mut books) = (Extent { start: buffer.address(), bytes }, self.books());
        let kind = Kind { stream: stream.handle, class: SizeClass::of(bytes), piece: None };
        books.enter(request.block(memory, PoolId::SHARED, kind), Some(buffer));
        Ok(Receipt::new(&books, memory))
    }

    #[inline]
    fn buffer_on(&self, stream: &Stream, bytes: usize) -> tidegate::Result<tidegate::Buffer<u8>> {
        stream.alloc(bytes).map_err(|error| match error {
            // The only memory left is behind work that a capture keeps us from waiting for.
            Error::Capturing { .. } => Insides(self.device).refusal(bytes),
            error => error,
        })
    }

    fn allocate_in(&self, id: PoolId, request: Request) -> Result<Receipt> {
        if let Some(receipt) = Self::take_from(&mut self.books(), id, request) {
            return Ok(receipt);
        }
        self.complete_all();
        let mut books = self.books();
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
                let buffer = self.buffer_on(&self.idle_stream, bytes)?;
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

    /// The library has done all that it can. What is left is memory that only PyTorch and the pools can give up.
    #[cold]
    fn retry(
        &self,
        request: Request,
        pool: Option<PoolId>,
        reclaim: impl FnOnce(),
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
        reclaim();
        self.release_pools(PoolId::SHARED)?;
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
