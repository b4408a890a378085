//! The words that a row may use for its operation.

use crate::trace::types::Op;

pub fn parse_op(text: &str) -> Option<Op> {
    [("alloc", Op::Alloc), ("free", Op::Free)]
        .into_iter()
        .find_map(|(name, op)| text.eq_ignore_ascii_case(name).then_some(op))
}
