//! Products.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::sample::Index;
use tidegate::{Error, GraphPool, Matrix, Result, bf16, f8e4m3, f8e5m2, f16};
use tidegate_device::tile::Element;
use tidegate_ops::{MatmulType, ResultOf, Scratch};

use crate::setting::{Layout, Setting, Tensor, in_each_form, indices};

#[derive(Clone, Copy, Debug)]
struct Case {
    sizes: [usize; 3],
    /// Those of `a` and of `b`.
    batches: [[usize; 2]; 2],
    layouts: [Layout; 3],
    /// With none, the product picks its own.
    plan: Option<Index>,
    seed: u64,
}

impl Case {
    fn dense(sizes: [usize; 3]) -> Self {
        Self {
            sizes,
            batches: [[1; 2]; 2],
            layouts: [Layout::DENSE, Layout::BY_COLUMNS, Layout::DENSE],
            plan: None,
            seed: 1,
        }
    }

    fn any(setting: &Setting) -> impl Strategy<Value = Self> {
        let most = if setting.is_simulated { 200usize } else { 700 };
        let size = || prop_oneof![1 => 0..3usize, 3 => 1..most, 4 => (1..most / 8).prop_map(|eighths| 8 * eighths)];
        let dimension = || prop_oneof![6 => Just([1, 1]), 1 => Just([2, 2]), 1 => Just([1, 3]), 1 => Just([2, 1])];
        let batches = [dimension(), dimension()]
            .prop_map(|[outer, inner]| [0, 1].map(|operand| [outer[operand], inner[operand]]));
        (
            [size(), size(), size()],
            batches,
            [Layout::any(), Layout::any(), Layout::any()],
            any::<Option<Index>>(),
            any::<u64>(),
        )
            .prop_map(|(sizes, batches, layouts, plan, seed)| Self { sizes, batches, layouts, plan, seed })
    }

    fn tensors<T: Element, U: Element>(
        self,
        Setting { stream, .. }: &Setting,
    ) -> Result<(Tensor<T>, Tensor<T>, Tensor<U>)> {
        let (Self { sizes: [m, n, k], batches: [of_a, of_b], layouts, .. }, random) =
            (self, &mut Rng::with_seed(self.seed));
        Ok((
            Tensor::random(stream, [of_a[0], of_a[1], m, k], layouts[0], 2.0, random)?,
            Tensor::random(stream, [of_b[0], of_b[1], k, n], layouts[1], 2.0, random)?,
            Tensor::new(stream, [of_a[0].max(of_b[0]), of_a[1].max(of_b[1]), m, n], layouts[2], |_| f32::NAN)?,
        ))
    }
}

/// Every element must have been written. Of a large result, some 2 million terms are added up again.
fn assert_product<T: Element, U: Element>(
    a: &Tensor<T>,
    b: &Tensor<T>,
    c: &Tensor<U>,
    scale: impl Fn(usize, usize) -> f64,
) {
    let (depth, mut random) = (a.shape[3], Rng::with_seed(2));
    let one_in = (c.shape.iter().product::<usize>() * depth).div_ceil(2_000_000).max(1);
    let (of_result, of_terms) =
        (if size_of::<U>() == 4 { 0.0 } else { 1.0 / 256.0 }, if size_of::<T>() == 1 { 5e-4 } else { 2e-6 });
    for index @ [outer, inner, row, column] in indices(c.shape) {
        assert!(c.get(index).is_finite(), "{index:?} is {}", c.get(index));
        if random.usize(..one_in) == 0 {
            let terms = (0..depth)
                .map(|k| a.get([outer, inner, row, k]) * b.get([outer, inner, k, column]) * scale(row, column));
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            let error = (c.get(index) - sum).abs();
            assert!(
                error <= of_result * sum.abs() + of_terms * size + 1e-7,
                "{index:?} is {}, and should be {sum}",
                c.get(index)
            );
        }
    }
}

fn multiply<T: MatmulType, U: ResultOf<T>>(setting: &Setting, case: Case) -> Result<()> {
    let (Setting { ops, stream, .. }, (a, b, mut c)) = (setting, case.tensors::<T, U>(setting)?);
    a.with(|a| {
        b.with(|b| {
            let Some(index) = case.plan else { return c.with_mut(|c| ops.matmul(stream, a, b, c)) };
            let product = ops.plan_matmul(a, b)?;
            let plan = *index.get(&Vec::from_iter(product.plans()));
            let product = product.with_plan(plan)?;
            // What it held before must not matter.
            let mut scratch = Scratch::new(stream, stream.upload(&vec![0xff; product.scratch_bytes()])?)?;
            c.with_mut(|c| product.with_scratch(&mut scratch).store(stream, c))
        })
    })?;
    c.download(stream).map(|()| assert_product(&a, &b, &c, |_, _| 1.0))
}

#[test]
fn a_product_of_any_sizes_layouts_batches_and_plan_agrees_with_plain_sums() {
    in_each_form(|setting| {
        setting.check(24, (Case::any(setting), 0..4), |(case, types)| match types {
            0 => multiply::<bf16, bf16>(setting, case),
            1 => multiply::<bf16, f32>(setting, case),
            2 => multiply::<f16, f16>(setting, case),
            _ => multiply::<f16, f32>(setting, case),
        });
        Ok(())
    });
}

/// The tiles are more than the blocks, and the stages more than a ring has. The terms are whole numbers, so every plan gives the same bits.
fn try_every_kernel<T: MatmulType, U: ResultOf<T>>(setting: &Setting) -> Result<()> {
    let (Setting { ops, stream, .. }, [m, n, k]) =
        (setting, if setting.is_simulated { [136, 264, 328] } else { [2056, 2312, 1040] });
    let mut random = Rng::with_seed(1);
    let a = Tensor::<T>::new(stream, [1, 1, m, k], Layout::DENSE, |_| random.i8(-2..=2).into())?;
    let b = Tensor::<T>::new(stream, [1, 1, k, n], Layout::BY_COLUMNS, |_| random.i8(-2..=2).into())?;
    let mut first = Tensor::<U>::new(stream, [1, 1, m, n], Layout::DENSE, |_| f32::NAN)?;
    a.with(|a| b.with(|b| first.with_mut(|c| ops.matmul(stream, a, b, c))))?;
    first.download(stream).map(|()| assert_product(&a, &b, &first, |_, _| 1.0))?;
    let (expected, mut c) = (stream.download(&first.buffer.view(..m * n)?.cast::<u8>()?)?, stream.alloc::<U>(m * n)?);
    a.with(|a| {
        b.with(|b| {
            for plan in ops.plan_matmul(a, b)?.plans().filter(|plan| plan.splits() == 1 || !setting.is_simulated) {
                stream.fill(&mut c, U::from_f32(f32::NAN))?;
                ops.plan_matmul(a, b)?.with_plan(plan)?.store(stream, c.matrix_mut(m, n)?)?;
                assert!(stream.download(&c.view(..)?.cast::<u8>()?)? == expected, "{plan:?} gives another result");
            }
            Ok(())
        })
    })
}

#[test]
fn every_kernel_for_bf16_is_right() {
    in_each_form(try_every_kernel::<bf16, bf16>);
}

#[test]
#[ignore = "it is slow on the simulated device, where it adds little"]
fn every_kernel_for_f16_is_right() {
    in_each_form(try_every_kernel::<f16, f32>);
}

#[test]
fn every_kernel_for_fp8_is_right_on_hopper_and_an_older_card_refuses_it_by_name() {
    in_each_form(|setting| {
        match try_every_kernel::<f8e4m3, bf16>(setting).and_then(|()| try_every_kernel::<f8e5m2, f32>(setting)) {
            Err(error @ Error::Unavailable { .. }) if !setting.ops.has_wgmma() => {
                assert!(error.to_string().contains("fp8"), "{error}");
                Ok(())
            }
            outcome => outcome.map(|()| assert!(setting.ops.has_wgmma())),
        }
    });
}

#[test]
fn a_product_of_fp8_is_scaled_by_its_rows_and_columns_or_as_a_whole() {
    in_each_form(|setting @ Setting { ops, stream, .. }| {
        let property = |(case, are_single): (Case, [bool; 2])| {
            let (a, b, mut c) = case.tensors::<f8e4m3, f32>(setting)?;
            let [rows, columns] = [0, 1].map(|nth| {
                Vec::from_iter((0..if are_single[nth] { 1 } else { case.sizes[nth] }).map(|i| 0.5 + i as f32))
            });
            let (row_scales, column_scales) = (stream.upload(&rows)?, stream.upload(&columns)?);
            a.with(|a| {
                b.with(|b| c.with_mut(|c| ops.plan_matmul(a, b)?.store_scaled(stream, &row_scales, &column_scales, c)))
            })?;
            let scale = |row: usize, column: usize| f64::from(rows[row % rows.len()] * columns[column % columns.len()]);
            c.download(stream).map(|()| assert_product(&a, &b, &c, scale))
        };
        if ops.has_wgmma() {
            setting.check(12, (Case::any(setting), any::<[bool; 2]>()), property);
        }
        Ok(())
    });
}

#[test]
fn a_long_sum_of_fp8_keeps_its_small_terms() {
    in_each_form(|Setting { ops, stream, .. }| {
        if ops.has_wgmma() {
            let numbers =
                Vec::from_iter((0..4096).map(|k| f8e4m3::from_f32(if k == 0 { 448.0 } else { f32::from(k >= 128) })));
            let (x, mut y) = (stream.upload(&numbers)?, stream.alloc::<f32>(1)?);
            ops.matmul(stream, x.matrix(1, 4096)?, x.matrix(1, 4096)?.transposed(), y.matrix_mut(1, 1)?)?;
            assert_eq!(stream.download(&y)?, [448.0 * 448.0 + 3968.0]);
        }
        Ok(())
    });
}

#[test]
fn a_skinny_product_splits_its_sums_and_gives_the_same_bits_each_time_in_one_scratch() {
    in_each_form(|setting @ Setting { ops, stream, .. }| {
        let (a, b, mut c) = Case::dense([5, 16, 16_384]).tensors::<bf16, f32>(setting)?;
        let mut results = Vec::new();
        a.with(|a| {
            b.with(|b| {
                let product = || ops.plan_matmul(a, b);
                assert!(product()?.plan().splits() > 1, "{}", product()?.plan());
                let mut scratch = Scratch::new(stream, stream.alloc(product()?.scratch_bytes())?)?;
                for _ in 0..4 {
                    c.with_mut(|c| product()?.with_scratch(&mut scratch).store(stream, c))?;
                    results.push(Vec::from_iter(stream.download(&c.buffer)?.into_iter().map(f32::to_bits)));
                }
                Ok(())
            })
        })?;
        assert!(results.iter().all(|result| *result == results[0]));
        c.download(stream).map(|()| assert_product(&a, &b, &c, |_, _| 1.0))
    });
}

#[test]
fn a_graph_of_products_through_temporaries_follows_another_stream_at_each_replay() {
    in_each_form(|Setting { ops, stream, .. }| {
        // One has dense rows, and the other must be copied first.
        for side in [72, 75] {
            let (other, mut x) = (stream.device().stream()?, stream.alloc::<bf16>(side * side)?);
            let (graph, cube) = stream.capture_with(&GraphPool::new(), |stream| {
                let (mut square, mut cube) = (stream.alloc::<bf16>(side * side)?, stream.alloc::<f32>(side * side)?);
                ops.matmul(stream, x.matrix(side, side)?, x.matrix(side, side)?, square.matrix_mut(side, side)?)?;
                ops.matmul(stream, square.matrix(side, side)?, x.matrix(side, side)?, cube.matrix_mut(side, side)?)?;
                Ok::<_, Error>(cube)
            })?;
            for shift in 1..4 {
                let rotation = |shift, one| {
                    Vec::from_iter(
                        (0..side * side).map(|i| if (i / side + shift) % side == i % side { one } else { 0.0 }),
                    )
                };
                other.upload_into(&Vec::from_iter(rotation(shift, 2.0).into_iter().map(bf16::from_f32)), &mut x)?;
                stream.replay(&graph)?;
                assert!(other.download(&cube)? == rotation(3 * shift, 8.0));
            }
        }
        Ok(())
    });
}

#[test]
fn a_batch_may_repeat_one_matrix_by_a_stride_of_zero() {
    in_each_form(|Setting { ops, stream, .. }| {
        let (x, mut y) = (stream.upload(&[bf16::ONE; 64])?, stream.alloc::<f32>(3 * 64)?);
        let repeated = Matrix::strided(&x, [3, 8, 8], [0, 8, 1])?;
        let rows_alike = Matrix::strided(&x, [8, 8], [0, 1])?;
        ops.matmul(stream, repeated, rows_alike, tidegate::MatrixMut::strided(&mut y, [3, 8, 8], [64, 8, 1])?)?;
        stream.download(&y).map(|y| assert_eq!(y, [8.0; 3 * 64]))
    });
}

#[test]
fn what_has_no_product_is_refused_with_the_cause() {
    in_each_form(|Setting { ops, stream, .. }| {
        let (x, mut y) = (stream.alloc_zeroed::<bf16>(24)?, stream.alloc::<bf16>(16)?);
        let (a, mut small) = (x.matrix(4, 6)?, Scratch::new(stream, stream.alloc(100)?)?);
        let batch = |count| Matrix::strided(&x, [count, 2, 2], [4, 2, 1]);
        let refusals = [
            (ops.matmul(stream, a, a, y.matrix_mut(4, 4)?), "the first's columns must be the second's rows"),
            (ops.plan_matmul(batch(2)?, batch(3)?).map(drop), "the same or 1"),
            (ops.matmul(stream, a, a.transposed(), y.matrix_mut(2, 8)?), "[1, 1, 4, 4], and its result [1, 1, 2, 8]"),
            (
                ops.plan_matmul(a, a.transposed())?.with_scratch(&mut small).store(stream, y.matrix_mut(4, 4)?),
                "and was given 100",
            ),
        ];
        for (outcome, words) in refusals {
            assert!(
                outcome.as_ref().is_err_and(|error| error.to_string().contains(words)),
                "{outcome:?} lacks `{words}`"
            );
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn products_beyond_four_gibibytes_are_right() {
    crate::support::on_gpu(|device| {
        const ROWS: usize = 1 << 21;
        let (ops, stream) = (tidegate_ops::Ops::load(&device)?, device.stream()?);
        let (mut a, mut c) = (stream.alloc_zeroed::<bf16>(ROWS * 1088)?, stream.alloc::<f32>(ROWS * 1088)?);
        let identity = stream
            .upload(&Vec::from_iter((0..1088 * 1088).map(|i| if i % 1089 == 0 { bf16::ONE } else { bf16::ZERO })))?;
        let last_row = Vec::from_iter((0..1088).map(|column| (column % 251) as f32));
        stream.upload_into(
            &Vec::from_iter(last_row.iter().copied().map(bf16::from_f32)),
            &mut a.view_mut((ROWS - 1) * 1088..)?,
        )?;
        ops.matmul(&stream, a.matrix(ROWS, 1088)?, identity.matrix(1088, 1088)?, c.matrix_mut(ROWS, 1088)?)?;
        stream
            .download(&c.view((ROWS - 2) * 1088..)?)
            .map(|found| assert!(found == [vec![0.0; 1088], last_row].concat()))
    });
}

#[test]
fn a_result_of_few_rows_is_right_by_every_plan() {
    in_each_form(|setting @ Setting { ops, stream, .. }| {
        for rows in [1, 16, 27] {
            let (a, b, _) = Case::dense([rows, 72, 520]).tensors::<bf16, f32>(setting)?;
            let plans = a.with(|a| b.with(|b| Ok(Vec::from_iter(ops.plan_matmul(a, b)?.plans()))))?;
            assert_eq!(plans.iter().any(|plan| plan.tile().rows < 64), ops.has_wgmma());
            for plan in plans.into_iter().filter(|plan| plan.tile().rows < 64 || !setting.is_simulated) {
                let mut c = Tensor::<f32>::new(stream, [1, 1, rows, 72], Layout::DENSE, |_| f32::NAN)?;
                a.with(|a| b.with(|b| c.with_mut(|c| ops.plan_matmul(a, b)?.with_plan(plan)?.store(stream, c))))?;
                c.download(stream).map(|()| assert_product(&a, &b, &c, |_, _| 1.0))?;
            }
        }
        Ok(())
    });
}

#[test]
fn only_the_last_tiles_are_split_when_the_others_fill_whole_rounds() {
    in_each_form(|setting @ Setting { ops, stream, .. }| {
        let tiles = stream.device().info().multiprocessors as usize + 1;
        let (a, b, mut c) = Case::dense([60, 64 * tiles, 384]).tensors::<bf16, f32>(setting)?;
        a.with(|a| {
            b.with(|b| {
                let product = ops.plan_matmul(a, b)?;
                let plan = product.plans().find(|plan| {
                    [plan.tile().rows, plan.tile().columns] == [64; 2] && plan.tile().b_by_columns && plan.splits() == 3
                });
                let product = product.with_plan(plan.unwrap())?;
                let counters = tidegate_ops_device::arrays::reduce::TOTALS_LEN * size_of::<u64>();
                assert!((3 * 64 * 64 * 4..4 * 64 * 64 * 4).contains(&(product.scratch_bytes() - counters)));
                c.with_mut(|c| product.store(stream, c))
            })
        })?;
        c.download(stream).map(|()| assert_product(&a, &b, &c, |_, _| 1.0))
    });
}

proptest! {
    #[test]
    fn a_divisor_divides_exactly(bits in [0..31u32, 0..31], seeds in any::<[u32; 2]>()) {
        let [number, dividend] = [0, 1].map(|nth| (seeds[nth] >> 1 >> bits[nth]).max(1));
        let (divisor, most) = (tidegate_ops::tiles::Divisor::new(number), i32::MAX as u32);
        // An error would first show just below a multiple.
        for dividend in [dividend, most, most - most % number - 1] {
            prop_assert_eq!(divisor.divide(dividend), [dividend / number, dividend % number]);
        }
    }
}
