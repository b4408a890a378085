//! Protocols that are written by hand, for one block of 128 threads. Its first thread starts every copy.

use tidegate_device::pipeline::raw::{self, Mbarrier};
use tidegate_device::prelude::*;
use tidegate_device::tile::{At, InFlight, Operands, PerRow, TensorMap, TensorMapMut, Tile};

use crate::{TILES, twins};

const BYTES: u32 = 64 * 128;

/// Room for a tile, and the mbarrier that its loads arrive at.
#[derive(Clone, Copy)]
struct Stage {
    address: u32,
    full: Mbarrier,
}

#[inline(always)]
fn is_first() -> bool {
    thread::thread_idx_x() == 0
}

#[inline(always)]
fn mbarrier(number: u32, arrivals: u32) -> Mbarrier {
    // SAFETY: no `Block` is in use, and a barrier follows the start.
    unsafe {
        let mbarrier = Mbarrier::nth(number);
        if is_first() {
            mbarrier.init(arrivals);
            raw::fence_proxy();
        }
        thread::sync_threads();
        mbarrier
    }
}

#[inline(always)]
fn stages<const N: usize>() -> [Stage; N] {
    let memory = raw::tile_memory();
    assert!(memory.end - memory.start >= N as u32 * BYTES && thread::block_dim_x() == 128);
    core::array::from_fn(|nth| Stage { address: memory.start + nth as u32 * BYTES, full: mbarrier(nth as u32, 1) })
}

/// The safety of each access: `stages` has checked the memory, and the right kernels wait for every copy.
#[expect(clippy::undocumented_unsafe_blocks, reason = "it is the same for each")]
impl Stage {
    #[inline(always)]
    fn load_expecting(self, x: TensorMap<'_, bf16>, tile: u32, bytes: u32) {
        if is_first() {
            self.full.arrive_expecting(bytes);
            unsafe { raw::load_box(x, At::new(64 * tile, 0), self.address, self.full) };
        }
    }

    #[inline(always)]
    fn load(self, x: TensorMap<'_, bf16>, tile: u32) {
        self.load_expecting(x, tile, BYTES);
    }

    #[inline(always)]
    fn start_store(self, y: TensorMapMut<'_, bf16>, tile: u32) {
        if is_first() {
            (0..4).for_each(|nth| unsafe {
                raw::store_box(self.address + nth * BYTES / 4, y, At::new(64 * tile + 16 * nth, 0))
            });
            raw::commit_stores();
        }
    }

    /// Stores what the threads have written, and waits until they may write again.
    #[inline(always)]
    fn store(self, y: TensorMapMut<'_, bf16>, tile: u32) {
        raw::fence_proxy();
        thread::sync_threads();
        self.start_store(y, tile);
        raw::wait_stores(0);
        thread::sync_threads();
    }

    #[inline(always)]
    fn map_into(self, other: Self, new: impl Fn(f32) -> f32) {
        for offset in (0..4).map(|step| 16 * (128 * step + thread::thread_idx_x())) {
            let numbers: [bf16; 8] = unsafe { raw::read(self.address + offset) };
            unsafe { raw::write(other.address + offset, numbers.map(|number| bf16::narrow(new(number.widen())))) };
        }
    }

    #[inline(always)]
    fn double_into(self, other: Self) {
        self.map_into(other, |number| 2.0 * number);
    }

    #[inline(always)]
    fn start_square(self) -> InFlight<impl Operands<64, 64>, 64, 64> {
        let tile = || unsafe { raw::tile_at::<bf16, 64, 64>(self.address) };
        tile().times(tile().transposed()).start()
    }

    #[inline(always)]
    fn write(self, sums: Tile<f32, 64, 64>) {
        sums.for_each_pair(PerRow::from_fn(|row| self.address + 128 * row), |row, column, pair| unsafe {
            raw::write(raw::swizzle(row + 2 * column), pair.map(bf16::narrow));
        });
    }
}

twins! {
    /// The twin waits for a tile only after it has read it.
    fn read_after_wait<BUG>(x, y) {
        let [input, output] = stages();
        for tile in 0..TILES {
            input.load(x, tile);
            if !BUG {
                input.full.wait(tile % 2);
            }
            input.double_into(output);
            input.full.wait(tile % 2);
            output.store(y, tile);
        }
    }

    /// One thread waits for all. The twin lacks the barrier that tells the others.
    fn one_thread_waits<BUG>(x, y) {
        let [input, output] = stages();
        for tile in 0..TILES {
            input.load(x, tile);
            if is_first() {
                input.full.wait(tile % 2);
            }
            if !BUG {
                thread::sync_threads();
            }
            input.double_into(output);
            output.store(y, tile);
        }
    }

    /// Two tiles are loaded at a time. The twin waits for the first, and reads both.
    fn two_stages<BUG>(x, y) {
        let [first, second, output] = stages();
        for lap in 0..TILES / 2 {
            first.load(x, 2 * lap);
            second.load(x, 2 * lap + 1);
            for (nth, stage) in [(0, first), (1, second)] {
                if BUG { first } else { stage }.full.wait(lap % 2);
                stage.double_into(output);
                stage.full.wait(lap % 2);
                output.store(y, 2 * lap + nth);
            }
        }
    }

    /// The twin starts the product before its tile has arrived.
    fn square_after_wait<BUG>(x, y) {
        let [input, output] = stages();
        for tile in 0..TILES {
            input.load(x, tile);
            if !BUG {
                input.full.wait(tile % 2);
            }
            let sums = input.start_square().wait();
            input.full.wait(tile % 2);
            output.write(sums);
            output.store(y, tile);
        }
    }

    /// The next tile is loaded early. The twin lacks the barrier after the threads' reads.
    fn load_after_reads<BUG>(x, y) {
        let [input, output] = stages();
        input.load(x, 0);
        for tile in 0..TILES {
            input.full.wait(tile % 2);
            thread::sync_threads();
            input.double_into(output);
            raw::fence_proxy();
            if !BUG {
                thread::sync_threads();
            }
            if tile + 1 < TILES {
                input.load(x, tile + 1);
            }
            output.store(y, tile);
        }
    }

    /// The twin loads the next tile while the product still reads this one.
    fn square_then_load<BUG>(x, y) {
        let [input, output] = stages();
        input.load(x, 0);
        for tile in 0..TILES {
            let load_next = || {
                thread::sync_threads();
                input.load(x, (tile + 1) % TILES);
            };
            input.full.wait(tile % 2);
            let running = input.start_square();
            if BUG {
                load_next();
            }
            output.write(running.wait());
            if !BUG {
                load_next();
            }
            output.store(y, tile);
        }
        input.full.wait(TILES % 2);
    }

    /// Each warp frees the stage by an mbarrier. The twin has only the last lane's reads in mind, and lacks the warp's barrier.
    fn free_after_reads<BUG>(x, y) {
        let ([input, output], empty) = (stages(), mbarrier(2, 4));
        input.load(x, 0);
        for tile in 0..TILES {
            input.full.wait(tile % 2);
            thread::sync_threads();
            input.double_into(output);
            raw::fence_proxy();
            if !BUG {
                Lanes::ALL.sync();
            }
            if thread::thread_idx_x() % 32 == 31 {
                empty.arrive();
            }
            if is_first() && tile + 1 < TILES {
                empty.wait(tile % 2);
                input.load(x, tile + 1);
            }
            output.store(y, tile);
        }
    }

    /// The twin writes the next result while the store still reads the last.
    fn write_after_store<BUG>(x, y) {
        let [input, output] = stages();
        for tile in 0..TILES {
            input.load(x, tile);
            input.full.wait(tile % 2);
            raw::wait_stores(u32::from(BUG));
            thread::sync_threads();
            input.double_into(output);
            raw::fence_proxy();
            thread::sync_threads();
            output.start_store(y, tile);
        }
        raw::wait_stores(0);
    }

    /// The twin has no fence between the threads' writes and the store.
    fn fence_before_store<BUG>(x, y) {
        double_all(x, y, || !BUG, 0);
    }

    /// In the twin only the thread that stores has a fence, before the others' writes are known to it.
    fn fence_in_every_thread<BUG>(x, y) {
        double_all(x, y, || !BUG || is_first(), 0);
    }

    /// The twin ends while its last store still reads shared memory.
    fn end_after_stores<BUG>(x, y) {
        double_all(x, y, || true, u32::from(BUG));
    }

    /// The threads negate the operand. The twin has no fence between that and the product.
    fn square_after_fence<BUG>(x, y) {
        let [input, operand, output] = stages();
        for tile in 0..TILES {
            input.load(x, tile);
            input.full.wait(tile % 2);
            input.map_into(operand, |number| -number);
            if !BUG {
                raw::fence_proxy();
            }
            thread::sync_threads();
            output.write(operand.start_square().wait());
            output.store(y, tile);
        }
    }

    /// The twin expects as many bytes as a tile has elements.
    fn bytes_of_elements<BUG>(x, y) {
        expect_and_wait(x, y, if BUG { 64 * 64 } else { BYTES }, |tile| tile % 2);
    }

    /// The twin expects two boxes, and loads one.
    fn bytes_of_boxes<BUG>(x, y) {
        expect_and_wait(x, y, if BUG { 2 * BYTES } else { BYTES }, |tile| tile % 2);
    }

    /// The twin always waits for the first phase.
    fn parity_flips<BUG>(x, y) {
        expect_and_wait(x, y, BYTES, |tile| if BUG { 0 } else { tile % 2 });
    }

    /// The twin begins with the parity that a producer would.
    fn parity_begins<BUG>(x, y) {
        expect_and_wait(x, y, BYTES, |tile| (tile + u32::from(BUG)) % 2);
    }

    /// It loads a tile ahead. The twin ends while one that it does not need is on its way.
    fn end_after_loads<BUG>(x, y) {
        let [input, output] = stages();
        input.load(x, 0);
        for tile in 0..TILES {
            input.full.wait(tile % 2);
            input.double_into(output);
            output.store(y, tile);
            if BUG || tile + 1 < TILES {
                input.load(x, tile + 1);
            }
        }
    }
}

/// The threads that `fences` picks have a fence before each store, and `left` stores are not waited for at the end.
#[inline(always)]
fn double_all(x: TensorMap<'_, bf16>, y: TensorMapMut<'_, bf16>, fences: impl Fn() -> bool, left: u32) {
    let [input, output] = stages();
    for tile in 0..TILES {
        input.load(x, tile);
        input.full.wait(tile % 2);
        raw::wait_stores(0);
        thread::sync_threads();
        input.double_into(output);
        if fences() {
            raw::fence_proxy();
        }
        thread::sync_threads();
        output.start_store(y, tile);
    }
    raw::wait_stores(left);
}

#[inline(always)]
fn expect_and_wait(x: TensorMap<'_, bf16>, y: TensorMapMut<'_, bf16>, bytes: u32, parity: impl Fn(u32) -> u32) {
    let [input, output] = stages();
    for tile in 0..TILES {
        input.load_expecting(x, tile, bytes);
        input.full.wait(parity(tile));
        input.double_into(output);
        output.store(y, tile);
    }
}
