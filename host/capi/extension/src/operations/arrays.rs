//! Reductions, scans, selections, histograms and sorts.

use std::ops::Bound::{Excluded, Included, Unbounded};

use tidegate::Scalar;
use tidegate_ops::{ArrayOp, Direction, Keep, Reduction, Scan};

use super::{Argument, Call};
use crate::error::{Name, Result};
use crate::number::FromNumber;

impl Call<'_> {
    pub(super) fn sort<T: Scalar>(&self, keys: &mut Argument<'_>, values: &mut Option<Argument<'_>>) -> Result<()> {
        let (direction, rows) = (self.direction()?, keys.facts.rows);
        views!(keys: mut);
        let Some(values) = values else { return self.queue(self.ops.sort_rows::<T>(direction, rows, keys)?) };
        macro_rules! by_size {
            ($($bytes:literal $V:ty),*) => {
                match values.facts.element_bytes {
                    $($bytes => {
                        views!(values: mut);
                        self.queue(self.ops.sort_pairs_rows::<T, $V>(direction, rows, keys, values)?)
                    })*
                    _ => Err(Name { function: self.name, parameter: "values" }.wrong_type("takes elements of 1, 2, 4 or 8 bytes")),
                }
            };
        }
        by_size!(1 u8, 2 u16, 4 u32, 8 u64)
    }

    /// Those that read one array of items.
    pub(super) fn over_items<T: Scalar + FromNumber>(
        &self,
        items: &Argument<'_>,
        others: &mut [Option<Argument<'_>>],
    ) -> Result<()> {
        let (ops, rows, items) = (self.ops, items.facts.rows, &items.view::<T>()?);
        match (self.name, others) {
            ("reduce", [Some(out)]) => {
                views!(out: mut);
                self.queue(ops.reduce(self.reduction()?, items, out)?)
            }
            ("scan", [segments, Some(out)]) => {
                let kind = if self.option(1, "exclusive")? == Some(true) { Scan::Exclusive } else { Scan::Inclusive };
                views!(out: mut);
                match segments {
                    None => self.queue(ops.scan(kind, self.reduction()?, items, out)?),
                    Some(segments) => {
                        self.queue(ops.scan_segments(kind, self.reduction()?, &segments.view()?, items, out)?)
                    }
                }
            }
            ("select", [flags, Some(kept), rest, Some(count)]) => {
                let (low, high) = (
                    self.option(0, "low")?.map_or(Unbounded, Included),
                    self.option(1, "high")?.map_or(Unbounded, Excluded),
                );
                let keep =
                    flags.as_ref().map_or(Ok(Keep::Within(low, high)), |flags| flags.view().map(Keep::Flagged))?;
                views!(kept: mut, count: mut);
                let Some(rest) = rest else { return self.queue(ops.select(keep, items, kept, count)?) };
                views!(rest: mut);
                self.queue(ops.partition(keep, items, kept, rest, count)?)
            }
            ("histogram", [Some(counts)]) => {
                let (start, width) =
                    self.option(0, "start")?.zip(self.option(1, "width")?).ok_or_else(|| self.missing())?;
                views!(counts: mut);
                self.queue(ops.histogram(start, width, items, counts)?)
            }
            ("top_k", [Some(found), Some(indices)]) => {
                views!(found: mut, indices: mut);
                self.queue(ops.top_k_rows(self.direction()?, rows, items, found, indices)?)
            }
            _ => Err(self.missing()),
        }
    }

    fn queue(&self, operation: ArrayOp<'_>) -> Result<()> {
        let mut scratch = self.scratch(operation.scratch_bytes())?;
        Ok(operation.with_scratch(&mut scratch).run(self.stream)?)
    }

    fn reduction(&self) -> Result<Reduction> {
        let position = self.option::<u8>(0, "reduction")?.map(usize::from);
        position
            .and_then(|it| [Reduction::Sum, Reduction::Min, Reduction::Max].get(it).copied())
            .ok_or_else(|| self.missing())
    }

    fn direction(&self) -> Result<Direction> {
        Ok(if self.option(0, "descending")? == Some(true) { Direction::Descending } else { Direction::Ascending })
    }
}
