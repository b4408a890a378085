//! What Python cannot show, since its threads seldom run at once.

use std::num::NonZeroUsize;
use std::ptr::null_mut;
use std::thread;

use tidegate::__private::Reuse;

use super::allocator::Allocator;
use super::types::{PoolId, default_stream};
use crate::blocks;
use crate::tensor::TorchStream;

/// Allocates and frees tensors and a C caller's blocks of one size, so that each address soon passes to another thread.
fn churn(allocator: &Allocator, user: TorchStream) {
    let (bytes, home) = (NonZeroUsize::new(4096).unwrap(), TorchStream { handle: default_stream(), ..user });
    for round in 0..2000 {
        let start = allocator.allocate(bytes, home, || ()).unwrap().block;
        if round % 8 == 0 {
            allocator.record_stream(start, user).unwrap();
        }
        Allocator::free(start).unwrap();
        // SAFETY: null is the default stream.
        let block = unsafe { blocks::allocate(bytes.get(), 0, null_mut(), Reuse::AsInPyTorch) }.unwrap();
        blocks::free(block, bytes.get()).unwrap();
    }
}

#[test]
fn the_table_agrees_with_the_statistics_while_threads_allocate_and_free() {
    let allocator = Allocator::of(0).unwrap();
    // It is leaked because the allocator keeps a permanent stream.
    let side = Box::leak(Box::new(allocator.device.stream().unwrap()));
    let user = TorchStream { handle: side.expose_raw(), device: 0, is_permanent: true };
    thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| churn(allocator, user)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            allocator.empty_cache(PoolId::SHARED).unwrap();
            let state = allocator.state();
            let (live, stats) = (state.live(allocator.device), state.stats);
            assert_eq!(live.len() as i64, stats.allocated.count.all.current);
            assert_eq!((live.len() + state.pending.len()) as i64, stats.active.count.all.current);
            assert!(live.iter().all(|block| state.segments.around(block.memory.start).is_some()));
        }
    });
    allocator.empty_cache(PoolId::SHARED).unwrap();
    assert_eq!(allocator.state().stats.active.bytes.all.current, 0);
    assert_eq!(allocator.device.memory_stats().live_bytes, 0);
}
