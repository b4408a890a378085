//! Pieces that are due a look, each listed once. By the time that one comes up, its identity may be another's.

use std::collections::VecDeque;

use super::piece::PieceId;

#[derive(Default)]
pub struct Due {
    order: VecDeque<PieceId>,
    is_listed: Vec<bool>,
}

impl Due {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.order.len()
    }

    #[inline(always)]
    pub fn push(&mut self, id: PieceId) {
        if id.slot() >= self.is_listed.len() {
            self.is_listed.resize(id.slot() + 1, false);
        }
        if !std::mem::replace(&mut self.is_listed[id.slot()], true) {
            self.order.push_back(id);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<PieceId> {
        self.order.pop_front().inspect(|id| self.is_listed[id.slot()] = false)
    }
}
