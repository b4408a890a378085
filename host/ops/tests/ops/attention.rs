//! Attention.

use fastrand::Rng;
use proptest::prelude::*;
use tidegate::{Buffer, Device, KernelBug, Matrix, MatrixMut, PageSet, PagedMatrix, Result, Stream, bf16, f16};
use tidegate_ops::{AttentionType, KeysAndValues, Ops};

use crate::setting::{Layout, Setting, Tensor, in_each_form};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Keys {
    Plain,
    Ragged,
    /// With so many tokens in a page.
    Paged(usize),
}

#[derive(Clone, Debug)]
struct Case {
    head: usize,
    key_heads: usize,
    heads_per_key: usize,
    /// Each sequence's queries and keys. Unless those are ragged or paged, all have the first's.
    lengths: Vec<[usize; 2]>,
    is_ragged: bool,
    keys: Keys,
    is_causal: bool,
    /// Of the queries. A wide one makes the running maximum jump.
    spread: f32,
    scale: Option<f32>,
    layouts: [Layout; 4],
    seed: u64,
}

impl Case {
    fn dense(head: usize, lengths: Vec<[usize; 2]>, is_causal: bool) -> Self {
        let (keys, layouts) = (Keys::Plain, [Layout::DENSE; 4]);
        Self {
            head,
            key_heads: 1,
            heads_per_key: 2,
            lengths,
            is_ragged: false,
            keys,
            is_causal,
            spread: 8.0,
            scale: None,
            layouts,
            seed: 1,
        }
    }

    fn any(setting: &Setting) -> impl Strategy<Value = Self> {
        let (most, most_heads) = if setting.is_simulated { (260usize, 2usize) } else { (1100, 8) };
        let length = || prop_oneof![2 => 0..3usize, 2 => 1..most / 4, 3 => 1..most, 1 => (1..most / 64).prop_map(|tiles| 64 * tiles)];
        let lengths = prop_oneof![[length(), length()], length().prop_map(|both| [both; 2])];
        let keys = prop::sample::select(vec![
            Keys::Plain,
            Keys::Plain,
            Keys::Ragged,
            Keys::Paged(8),
            Keys::Paged(48),
            Keys::Paged(256),
        ]);
        let heads = (prop_oneof![Just(64), Just(128)], 1..=most_heads, 1..=most_heads.min(4));
        let numbers = (prop_oneof![Just(2.0), Just(30.0)], prop::option::of(0.01..0.3f32), any::<u64>());
        let layouts = [Layout::any(), Layout::any(), Layout::any(), Layout::any()];
        (heads, prop::collection::vec(lengths, 1..4), any::<[bool; 2]>(), keys, numbers, layouts).prop_map(
            |(
                (head, key_heads, heads_per_key),
                lengths,
                [is_ragged, is_causal],
                keys,
                (spread, scale, seed),
                layouts,
            )| Self {
                head,
                key_heads,
                heads_per_key,
                lengths,
                is_ragged,
                keys,
                is_causal,
                spread,
                scale,
                layouts,
                seed,
            },
        )
    }
}

/// The queries, or the keys, of every sequence.
struct Batch {
    lengths: Vec<usize>,
    /// If it is ragged. A row of no sequence comes first, and another last.
    starts: Option<Vec<u32>>,
}

impl Batch {
    fn new(lengths: impl ExactSizeIterator<Item = usize>, is_ragged: bool) -> Self {
        let lengths = Vec::from_iter(lengths);
        let starts = (0..=lengths.len()).map(|count| 1 + lengths[..count].iter().sum::<usize>() as u32);
        let starts = is_ragged.then(|| starts.collect());
        Self { lengths: if is_ragged { lengths } else { vec![lengths[0]; lengths.len()] }, starts }
    }

    fn shape(&self, heads: usize, head: usize) -> [usize; 4] {
        let dense = [self.lengths.len(), heads, self.lengths[0], head];
        self.starts.as_ref().map_or(dense, |starts| [1, heads, starts[starts.len() - 1] as usize + 1, head])
    }

    fn index(&self, sequence: usize, head: usize, token: usize, element: usize) -> [usize; 4] {
        self.starts
            .as_ref()
            .map_or([sequence, head, token, element], |starts| [0, head, starts[sequence] as usize + token, element])
    }

    /// Rows of no sequence are NaN.
    fn random<T: AttentionType>(
        &self,
        stream: &Stream,
        shape: [usize; 4],
        layout: Layout,
        spread: f32,
        random: &mut Rng,
    ) -> Result<Tensor<T>> {
        let is_unused = |row| self.starts.is_some() && (row == 0 || row + 1 == shape[2]);
        Tensor::new(
            stream,
            shape,
            layout,
            |[_, _, row, _]| if is_unused(row) { f32::NAN } else { spread * (2.0 * random.f32() - 1.0) },
        )
    }
}

/// Keys and values in pages of a random order, whose unused slots are NaN.
struct Cache<T> {
    set: PageSet<T>,
    shape: [usize; 3],
    tables: Buffer<u32>,
    lengths: Buffer<u32>,
}

impl<T: AttentionType> Cache<T> {
    fn new(
        stream: &Stream,
        batch: &Batch,
        keys_and_values: [&Tensor<T>; 2],
        tokens: usize,
        random: &mut Rng,
    ) -> Result<Self> {
        let ([_, heads, _, head], table_len) =
            (keys_and_values[0].shape, batch.lengths.iter().max().unwrap().div_ceil(tokens) + 1);
        let (page_len, mut pages) = (2 * tokens * heads * head, Vec::from_iter(0..batch.lengths.len() * table_len));
        random.shuffle(&mut pages);
        let (mut numbers, mut tables) =
            (vec![T::narrow(f32::NAN); pages.len() * page_len], vec![u32::MAX; pages.len()]);
        for (sequence, token) in
            batch.lengths.iter().enumerate().flat_map(|(sequence, &len)| (0..len).map(move |token| (sequence, token)))
        {
            let place = sequence * table_len + token / tokens;
            tables[place] = pages[place] as u32;
            for (half, i) in (0..2 * heads * head).map(|i| (i % 2, i / 2)) {
                let number = keys_and_values[half].get(batch.index(sequence, i / head, token, i % head));
                numbers[pages[place] * page_len + (half * tokens + token % tokens) * heads * head + i] =
                    T::narrow(number as f32);
            }
        }
        let all = stream.upload(&numbers)?;
        let mut set = PageSet::new(stream, &all, page_len)?;
        let used = all.into_chunks(page_len)?.into_iter().zip(0..).filter(|(_, number)| tables.contains(number));
        stream.update_pages(&mut set, used.map(|(page, _)| page).collect(), &[])?;
        let lengths = stream.upload(&Vec::from_iter(batch.lengths.iter().map(|&len| len as u32)))?;
        Ok(Self { set, shape: [heads, tokens, head], tables: stream.upload(&tables)?, lengths })
    }

    fn lend(&self) -> Result<KeysAndValues<'_, T>> {
        let [heads, tokens, head] = self.shape;
        let half =
            |half| PagedMatrix::new(&self.set, half * tokens * heads * head, self.shape, [head, heads * head, 1]);
        Ok(KeysAndValues::Paged {
            keys: half(0)?,
            values: half(1)?,
            tables: self.tables.view(..)?,
            lengths: self.lengths.view(..)?,
        })
    }
}

fn attend<T: AttentionType>(Setting { ops, stream, .. }: &Setting, case: &Case) -> Result<()> {
    let (&Case { head, key_heads, heads_per_key, layouts, .. }, random) = (case, &mut Rng::with_seed(case.seed));
    let queries = Batch::new(case.lengths.iter().map(|lengths| lengths[0]), case.is_ragged);
    let keys = Batch::new(case.lengths.iter().map(|lengths| lengths[1]), case.keys != Keys::Plain);
    let (shape, key_shape) = (queries.shape(key_heads * heads_per_key, head), keys.shape(key_heads, head));
    let q = queries.random::<T>(stream, shape, layouts[0], case.spread, random)?;
    let (k, v) = (
        keys.random(stream, key_shape, layouts[1], 1.0, random)?,
        keys.random(stream, key_shape, layouts[2], 1.0, random)?,
    );
    let mut out = Tensor::<T>::new(stream, shape, layouts[3], |_| f32::NAN)?;
    let mut log_sums = stream.upload(&vec![f32::NAN; shape[..3].iter().product()])?;
    let [starts, key_starts] =
        [&queries, &keys].map(|batch| stream.upload(batch.starts.as_deref().unwrap_or_default()).unwrap());
    let cache = if let Keys::Paged(tokens) = case.keys {
        Some(Cache::new(stream, &keys, [&k, &v], tokens, random)?)
    } else {
        None
    };

    let mut launch = |queries: Matrix<'_, T>, keys: Matrix<'_, T>, values: Matrix<'_, T>| {
        let keys = match &cache {
            Some(cache) => cache.lend()?,
            None if case.keys == Keys::Ragged => KeysAndValues::Ragged { keys, values, starts: key_starts.view(..)? },
            None => KeysAndValues::Plain { keys, values },
        };
        let mut attention = ops.attention(queries, keys).causal(case.is_causal).with_log_sums(log_sums.view_mut(..)?);
        attention = if case.is_ragged { attention.ragged(starts.view(..)?) } else { attention };
        out.with_mut(|out| case.scale.into_iter().fold(attention, |it, scale| it.with_scale(scale)).store(stream, out))
    };
    q.with(|q| k.with(|k| v.with(|v| launch(q, k, v))))?;
    out.download(stream)?;
    let (log_sums, scale) = (stream.download(&log_sums)?, case.scale.map_or(1.0 / (head as f64).sqrt(), f64::from));

    let mut written = 0;
    for (sequence, (&query_len, &key_len)) in queries.lengths.iter().zip(&keys.lengths).enumerate() {
        // Of a long sequence, some 2 million terms are added up again.
        let one_in = (shape[1] * query_len * key_len * head).div_ceil(2_000_000).max(1);
        for (nth, token) in (0..shape[1] * query_len).map(|i| (i / query_len, i % query_len)) {
            let (own, theirs) = (
                |i| queries.index(sequence, nth, token, i),
                |key, i| keys.index(sequence, nth / heads_per_key, key, i),
            );
            let found = f64::from(log_sums[(own(0)[0] * shape[1] + nth) * shape[2] + own(0)[2]]);
            assert!(
                !found.is_nan() && (0..head).all(|i| out.get(own(i)).is_finite()),
                "{:?} is not all numbers",
                own(0)
            );
            written += 1;
            if random.usize(..one_in) > 0 {
                continue;
            }
            let seen = if case.is_causal { (key_len + token + 1).saturating_sub(query_len) } else { key_len };
            let scores = Vec::from_iter(
                (0..seen).map(|key| scale * (0..head).map(|i| q.get(own(i)) * k.get(theirs(key, i))).sum::<f64>()),
            );
            let highest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let log_sum = highest + scores.iter().map(|score| (score - highest).exp()).sum::<f64>().ln();
            assert!(
                found == log_sum || (found - log_sum).abs() < 1e-3,
                "{:?} has the log-sum-exp {found}, not {log_sum}",
                own(0)
            );
            let weights = Vec::from_iter(scores.iter().map(|score| (score - log_sum).exp()));
            for i in 0..head {
                let terms = weights.iter().enumerate().map(|(key, weight)| weight * v.get(theirs(key, i)));
                let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                assert!(
                    (out.get(own(i)) - sum).abs() <= size / 125.0 + 1e-5,
                    "{:?} is {}, and should be {sum}",
                    own(i),
                    out.get(own(i))
                );
            }
        }
    }
    assert_eq!(log_sums.iter().filter(|log_sum| !log_sum.is_nan()).count(), written);
    let rows = crate::setting::indices([shape[0], shape[1], shape[2], 1]);
    assert_eq!(rows.filter(|&index| !out.get(index).is_nan()).count(), written, "a row of no sequence was written");
    Ok(())
}

#[test]
fn attention_with_any_lengths_heads_layouts_and_cache_agrees_with_a_plain_softmax() {
    in_each_form(|setting| {
        let property =
            |(case, is_f16)| if is_f16 { attend::<f16>(setting, &case) } else { attend::<bf16>(setting, &case) };
        setting.check(12, (Case::any(setting), any::<bool>()), property);
        Ok(())
    });
}

#[test]
fn attention_is_right_when_each_block_has_many_long_jobs() {
    in_each_form(|setting| {
        // The older form has one size of tile, which the property covers.
        let (len, key_heads) = if !setting.is_simulated {
            (4500, 16)
        } else if setting.ops.has_wgmma() {
            (570, 1)
        } else {
            return Ok(());
        };
        for (head, is_causal, sequences, keys) in [
            (64, false, 1, Keys::Plain),
            (64, true, 2, Keys::Paged(32)),
            (128, true, 1, Keys::Plain),
            (128, true, 2, Keys::Ragged),
        ] {
            attend::<bf16>(
                setting,
                &Case { key_heads, keys, ..Case::dense(head, vec![[len; 2]; sequences], is_causal) },
            )?;
        }
        Ok(())
    });
}

#[test]
fn a_single_query_of_grouped_heads_sees_its_whole_cache() {
    in_each_form(|setting| {
        let case = Case::dense(128, vec![[1, 300], [1, 1], [1, 0], [1, 64]], true);
        attend::<bf16>(setting, &Case { key_heads: 2, heads_per_key: 3, keys: Keys::Paged(16), ..case })
    });
}

#[test]
fn what_attention_cannot_take_is_refused_with_the_cause() {
    in_each_form(|Setting { ops, stream, .. }| {
        let (x, mut y, mut log_sums) =
            (stream.alloc_zeroed::<bf16>(4096)?, stream.alloc::<bf16>(4096)?, stream.alloc(3)?);
        let strides = |[_, heads, tokens, head]: [usize; 4]| [heads * tokens * head, tokens * head, head, 1];
        let matrix = |shape| Matrix::strided(&x, shape, strides(shape)).unwrap();
        let plain = |q, k, v| ops.attention(matrix(q), KeysAndValues::Plain { keys: matrix(k), values: matrix(v) });
        let (usual, no_starts) = ([1, 4, 2, 64], stream.alloc(0)?);
        let refusals = [
            (plain([1, 4, 2, 96], [1, 4, 2, 96], [1, 4, 2, 96]), "64 or 128 elements, not 96"),
            (plain(usual, [1, 3, 2, 64], [1, 3, 2, 64]), "4 heads of queries cannot share 3"),
            (plain(usual, [2, 4, 2, 64], [2, 4, 2, 64]), "1 sequences"),
            (plain(usual, usual, [1, 4, 3, 64]), "and the values another"),
            (plain([1, 4, 3, 64], usual, usual), "and their results [1, 4, 2, 64]"),
            (plain(usual, usual, usual).with_scale(-1.0), "above zero"),
            (plain(usual, usual, usual).with_log_sums(log_sums.view_mut(..)?), "8 queries have as many"),
            (plain(usual, usual, usual).ragged(no_starts.view(..)?), "with 0 starts"),
        ];
        for (attention, words) in refusals {
            let outcome = attention.store(stream, MatrixMut::strided(&mut y, usual, strides(usual))?);
            assert!(
                outcome.as_ref().is_err_and(|error| error.to_string().contains(words)),
                "{outcome:?} lacks `{words}`"
            );
        }
        Ok(())
    });
}

#[test]
fn a_table_that_names_a_page_outside_the_set_is_reported() -> Result<()> {
    let device = Device::simulated()?;
    let (ops, stream, batch) = (Ops::load(&device)?, device.stream()?, Batch::new([20].into_iter(), false));
    let x = Tensor::<bf16>::new(&stream, [1, 1, 20, 64], Layout::DENSE, |_| 1.0)?;
    let (mut cache, mut y) =
        (Cache::new(&stream, &batch, [&x, &x], 16, &mut Rng::with_seed(1))?, stream.alloc(20 * 64)?);
    let second = stream.download(&cache.tables)?[1];
    stream.update_pages(&mut cache.set, Vec::new(), &[second as usize])?;
    x.with(|x| ops.attention(x, cache.lend()?).store(&stream, y.matrix_mut(20, 64)?))?;
    assert_eq!(stream.synchronize().unwrap_err().kernel_report().unwrap().bug, KernelBug::UnlistedPage);
    Ok(())
}
