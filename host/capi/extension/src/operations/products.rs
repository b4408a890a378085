//! Matrix products and attention.

use pyo3::exceptions::PyValueError;
use tidegate::{Matrix, MatrixMut, PagedMatrix, Pod, bf16, f8e4m3, f8e5m2, f16};
use tidegate_ops::{AttentionType, KeysAndValues};

use super::{Argument, Call};
use crate::error::{Name, Result};
use crate::number::Number::*;

impl Call<'_> {
    pub(super) fn matmul(
        &self,
        a: &Argument<'_>,
        b: &Argument<'_>,
        scales: [&Option<Argument<'_>>; 2],
        out: &mut Argument<'_>,
    ) -> Result<()> {
        macro_rules! multiply {
            ($($variant:ident $T:ty),*; $Narrow:ty, $product:ident, $c:ident => $store:expr) => {
                with_type!(a.facts.number, T in $($variant $T),* => with_type!(out.facts.number, U in F32 f32, F16 $Narrow, Bf16 $Narrow => {
                    let (layouts, (shape, strides)) = ([a, b].map(|it| it.facts.matrix), out.facts.matrix);
                    views!(a, b, out: mut);
                    let product = self.ops.plan_matmul::<T>(matrix(a, layouts[0])?, matrix(b, layouts[1])?)?;
                    let mut scratch = self.scratch(product.scratch_bytes())?;
                    let ($product, $c) = (product.with_scratch(&mut scratch), MatrixMut::<U>::strided(out, shape, strides)?);
                    Ok($store?)
                }))
            };
        }
        let narrow = if a.facts.number == Some(F16) { F16 } else { Bf16 };
        if ![Some(F32), Some(narrow)].contains(&out.facts.number) {
            let name = Name { function: self.name, parameter: "out" };
            return Err(
                name.wrong_type(format!("takes elements of float32 or {}, for these operands", narrow.names().1))
            );
        }
        let stream = self.stream;
        match (a.facts.number, scales) {
            (Some(F16), [None, None]) => multiply!(F16 f16; f16, product, c => product.store(stream, c)),
            (_, [None, None]) => {
                multiply!(Bf16 bf16, F8e4m3 f8e4m3, F8e5m2 f8e5m2; bf16, product, c => product.store(stream, c))
            }
            (Some(F8e4m3 | F8e5m2), [Some(rows), Some(columns)]) => {
                multiply!(F8e4m3 f8e4m3, F8e5m2 f8e5m2; bf16, product, c => product.store_scaled(stream, &rows.view()?, &columns.view()?, c))
            }
            _ => Err(PyValueError::new_err(
                "only a product of float8 has scales, and it takes both `row_scales` and `column_scales`",
            )
            .into()),
        }
    }

    pub(super) fn attend<T: AttentionType>(
        &self,
        [queries, keys, values]: [&Argument<'_>; 3],
        lists: &[Option<Argument<'_>>],
        out: &mut Argument<'_>,
        log_sums: &mut Option<Argument<'_>>,
    ) -> Result<()> {
        let (layouts, (shape, strides)) = ([queries, keys, values].map(|it| it.facts.matrix), out.facts.matrix);
        let lists = lists
            .iter()
            .map(|list| list.as_ref().map(Argument::view).transpose())
            .collect::<tidegate::Result<Vec<_>>>()?;
        views!(queries, keys, values, out: mut);
        let (keys, values) = (matrix::<T>(keys, layouts[1])?, matrix(values, layouts[2])?);
        let keys = match lists[1..] {
            [None, None, None] => KeysAndValues::Plain { keys, values },
            [Some(starts), None, None] => KeysAndValues::Ragged { keys, values, starts },
            [None, Some(tables), Some(lengths)] => KeysAndValues::Paged {
                keys: PagedMatrix::of_batch(keys)?,
                values: PagedMatrix::of_batch(values)?,
                tables,
                lengths,
            },
            _ => {
                return Err(PyValueError::new_err(
                    "attention takes `key_starts`, or `page_tables` with `lengths`, or neither",
                )
                .into());
            }
        };
        let mut attention =
            self.ops.attention(matrix(queries, layouts[0])?, keys).causal(self.option(0, "causal")?.unwrap_or(false));
        attention =
            self.option(1, "scale")?.into_iter().fold(attention, |attention, scale| attention.with_scale(scale));
        attention = lists[0].into_iter().fold(attention, |attention, starts| attention.ragged(starts));
        if let Some(log_sums) = log_sums {
            attention = attention.with_log_sums(log_sums.bytes.view_mut(..)?.cast()?);
        }
        let mut scratch = self.scratch(attention.scratch_bytes())?;
        Ok(attention.with_scratch(&mut scratch).store(self.stream, MatrixMut::strided(out, shape, strides)?)?)
    }
}

fn matrix<'a, T: Pod>(
    elements: &'a tidegate::View<'_, T>,
    (shape, strides): ([usize; 4], [usize; 4]),
) -> tidegate::Result<Matrix<'a, T>> {
    Matrix::strided(elements, shape, strides)
}
