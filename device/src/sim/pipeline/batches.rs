//! Asynchronous operations that are committed in batches, and waited for in order: one thread's stores, or one group's products.

use std::collections::VecDeque;

use crate::backend::checker::Time;
use crate::backend::report::Site;

#[derive(Default)]
pub struct Batches {
    /// The line of an operation that has been started since the last commit.
    pub open: Option<Site>,
    /// The same for each batch that has not been waited for, with the time of its commit.
    committed: VecDeque<(Option<Site>, Time)>,
}

impl Batches {
    pub fn commit(&mut self, now: Time) {
        self.committed.push_back((self.open.take(), now));
    }

    /// Ends all but the last `pending`. If that ends any, whatever was started before the result has ended.
    pub fn wait(&mut self, pending: u32) -> Option<Time> {
        let ending = self.committed.len().saturating_sub(pending as usize);
        self.committed.drain(..ending).next_back().map(|(_, time)| time)
    }

    pub fn unawaited(&self) -> Option<Site> {
        self.committed.iter().find_map(|&(site, _)| site).or(self.open)
    }
}
