//! The free stretches of the memory that graphs keep for their temporaries.
//!
//! Unlike a heap's pieces, they carry no work, and any part of one can be taken.

use std::collections::BTreeSet;

use rangemap::RangeMap;

use crate::driver::Extent;
use crate::id::DeviceAddress;

/// Neighbours merge if they are of the same kind, `K`.
#[derive(Debug)]
pub struct FreeRuns<K> {
    by_address: RangeMap<DeviceAddress, K>,
    by_size: BTreeSet<(usize, DeviceAddress)>,
}

impl<K: Copy + Eq> Default for FreeRuns<K> {
    fn default() -> Self {
        Self { by_address: RangeMap::new(), by_size: BTreeSet::new() }
    }
}

impl<K: Copy + Eq> FreeRuns<K> {
    /// Frees `extent`, which is not empty.
    pub fn insert(&mut self, extent: Extent, kind: K) {
        self.change(extent, |runs| runs.insert(extent.addresses(), kind));
    }

    /// Takes whatever is free of `extent`, which is not empty.
    pub fn remove(&mut self, extent: Extent) {
        self.change(extent, |runs| runs.remove(extent.addresses()));
    }

    /// Whether all of `extent` is free.
    pub fn contains(&self, extent: Extent) -> bool {
        self.by_address.gaps(&extent.addresses()).next().is_none()
    }

    /// The run that has `address`.
    pub fn run_at(&self, address: DeviceAddress) -> Option<(Extent, K)> {
        self.by_address.get_key_value(&address).map(|(run, &kind)| (Extent::between(run.start, run.end), kind))
    }

    /// The runs of at least `bytes`, smallest first.
    pub fn rising_from(&self, bytes: usize) -> impl Iterator<Item = (Extent, K)> {
        let runs = self.by_size.range((bytes, DeviceAddress::NULL)..);
        runs.filter_map(|&(bytes, start)| Some((Extent { start, bytes }, *self.by_address.get(&start)?)))
    }

    /// Makes a change that can affect only the runs which overlap or touch `extent`.
    fn change(&mut self, extent: Extent, change: impl FnOnce(&mut RangeMap<DeviceAddress, K>)) {
        let near = extent.widened(1).addresses();
        for (run, _) in self.by_address.overlapping(&near) {
            self.by_size.remove(&(run.end.bytes_from(run.start), run.start));
        }
        change(&mut self.by_address);
        self.by_size
            .extend(self.by_address.overlapping(&near).map(|(run, _)| (run.end.bytes_from(run.start), run.start)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runs_are_always_those_of_a_plain_array() {
        let (mut runs, mut model, mut random) = (FreeRuns::default(), [None; 64], fastrand::Rng::with_seed(1));
        let at = |start: usize, bytes| Extent { start: DeviceAddress::new(start as u64), bytes };
        for _ in 0..10_000 {
            let (start, kind) = (random.usize(0..model.len()), random.bool().then(|| random.bool()));
            let bytes = random.usize(1..=9).min(model.len() - start);
            assert_eq!(runs.contains(at(start, bytes)), model[start..][..bytes].iter().all(Option::is_some));
            model[start..][..bytes].fill(kind);
            match kind {
                Some(kind) => runs.insert(at(start, bytes), kind),
                None => runs.remove(at(start, bytes)),
            }

            let (mut expected, mut next) = (Vec::new(), 0);
            for run in model.chunk_by(PartialEq::eq) {
                expected.extend(run[0].filter(|_| run.len() >= 2).map(|kind| (at(next, run.len()), kind)));
                next += run.len();
            }
            expected.sort_by_key(|(run, _)| run.bytes);
            assert_eq!(runs.rising_from(2).collect::<Vec<_>>(), expected);
        }
    }
}
