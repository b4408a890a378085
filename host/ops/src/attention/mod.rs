//! Forward attention: its operands, their checks, and its launch.

mod kernels;

use tidegate::{Error, LaunchConfig, Matrix, MatrixMut, PagedMatrix, Pod, Result, Stream, View, ViewMut};
use tidegate_device::tile::GROUP_THREADS;
use tidegate_ops_device::attention::Schedule;

pub(crate) use self::kernels::AttentionKernels;
pub use self::kernels::AttentionType;
use self::kernels::Variant;
use crate::ops::Ops;
use crate::repack;
use crate::scratch::{Needs, Scratch};

/// Forward attention, `softmax(q · kᵀ · scale) · v`, ready for its options and its launch.
///
/// The queries have the shape `[sequences, heads, tokens, head]` with any strides, and a head has 64 or 128 elements. The keys may be of
/// another length, and have fewer heads, which each serve an equal run of the queries' heads. A query that sees no keys gives zeros. No
/// sequence's result depends on another's elements.
///
/// ```
/// use tidegate::{Matrix, MatrixMut, bf16};
/// use tidegate_ops::{KeysAndValues, Ops};
///
/// let device = tidegate::Device::simulated()?;
/// let (ops, stream) = (Ops::load(&device)?, device.stream()?);
///
/// // Each of 10 tokens has 4 heads of 64.
/// let (shape, strides) = ([4, 10, 64], [64, 4 * 64, 1]);
/// let (x, mut y) = (stream.upload(&[bf16::ONE; 10 * 4 * 64])?, stream.alloc(10 * 4 * 64)?);
/// let heads = Matrix::strided(&x, shape, strides)?;
/// let attention = ops.attention(heads, KeysAndValues::Plain { keys: heads, values: heads }).causal(true);
/// attention.store(&stream, MatrixMut::strided(&mut y, shape, strides)?)?;
/// assert_eq!(stream.download(&y)?, [bf16::ONE; 10 * 4 * 64]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "attention does nothing until it is stored"]
pub struct Attention<'a, T: Pod> {
    ops: &'a Ops,
    queries: Matrix<'a, T>,
    starts: Option<View<'a, u32>>,
    keys: KeysAndValues<'a, T>,
    is_causal: bool,
    scale: Option<f32>,
    log_sums: Option<ViewMut<'a, f32>>,
    scratch: Option<&'a mut Scratch>,
}

/// Where [`Attention`] finds each sequence's keys and values. The two have one shape.
///
/// Starts, lengths and tables are on the device, so a graph sees them as they are at each replay. One that is out of bounds makes the kernel panic.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum KeysAndValues<'a, T: Pod> {
    /// Each is `[sequences, heads, tokens, head]`.
    Plain { keys: Matrix<'a, T>, values: Matrix<'a, T> },
    /// Each is `[heads, tokens, head]`, with one sequence after another. `starts` has each one's first token, and then the end of the last.
    Ragged { keys: Matrix<'a, T>, values: Matrix<'a, T>, starts: View<'a, u32> },
    /// Each page has `[heads, tokens, head]` of each. `tables` has an equal run for each sequence, which begins with the numbers of its pages,
    /// and `lengths` has how many tokens each has. What lies beyond those is never read.
    Paged { keys: PagedMatrix<'a, T>, values: PagedMatrix<'a, T>, tables: View<'a, u32>, lengths: View<'a, u32> },
}

impl<T: Pod> KeysAndValues<'_, T> {
    /// The sequences, the heads, about the tokens of each sequence, and the head.
    fn shape(&self) -> Result<[usize; 4]> {
        let (same, shape) = match *self {
            Self::Plain { keys, values } => (keys.shape() == values.shape(), keys.shape()),
            Self::Ragged { keys, values, starts } => (keys.shape() == values.shape(), ragged_shape(keys, starts)?),
            Self::Paged { keys, values, tables, lengths } => {
                let ([heads, tokens, head], sequences) = (keys.shape(), lengths.len());
                if !tables.len().is_multiple_of(sequences) {
                    return Err(Error::invalid(format!(
                        "{} page numbers are not equal tables for {sequences} sequences",
                        tables.len()
                    )));
                }
                (keys.shape() == values.shape(), [sequences, heads, tokens * tables.len() / sequences.max(1), head])
            }
        };
        if same {
            Ok(shape)
        } else {
            Err(Error::invalid(format!("the keys have the shape {shape:?}, and the values another")))
        }
    }
}

fn ragged_shape<T: Pod>(matrix: Matrix<'_, T>, starts: View<'_, u32>) -> Result<[usize; 4]> {
    match (matrix.shape(), starts.len().checked_sub(1)) {
        ([1, heads, tokens, head], Some(sequences)) => Ok([sequences, heads, tokens.div_ceil(sequences.max(1)), head]),
        (shape, _) => Err(Error::invalid(format!(
            "a ragged batch is `[heads, tokens, head]`, with a start for each sequence and one more; this is {shape:?}, with {} starts",
            starts.len()
        ))),
    }
}

impl Ops {
    /// The attention of `queries` to `keys`. By default every query sees every key of its sequence.
    pub fn attention<'a, T: AttentionType>(
        &'a self,
        queries: Matrix<'a, T>,
        keys: KeysAndValues<'a, T>,
    ) -> Attention<'a, T> {
        Attention {
            ops: self,
            queries,
            starts: None,
            keys,
            is_causal: false,
            scale: None,
            log_sums: None,
            scratch: None,
        }
    }
}

impl<'a, T: AttentionType> Attention<'a, T> {
    /// Whether a sequence's last query sees all its keys, and each query before that one fewer.
    pub fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// What the scores are multiplied by, which must be above zero. The default is one over the root of a head's size.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Takes the queries and the results as a [ragged](KeysAndValues::Ragged) batch with these `starts`. Rows of no sequence are not written.
    pub fn ragged(self, starts: View<'a, u32>) -> Self {
        Self { starts: Some(starts), ..self }
    }

    /// Also stores each query's log-sum-exp: the natural logarithm of its softmax's sum. They are dense, in the order of the queries' shape.
    pub fn with_log_sums(self, log_sums: ViewMut<'a, f32>) -> Self {
        Self { log_sums: Some(log_sums), ..self }
    }

    /// The scratch that it needs, which is none unless an input is not [aligned](Matrix::is_aligned), and so must be copied.
    pub fn scratch_bytes(&self) -> usize {
        self.needs().bytes()
    }

    /// Works in `scratch`. The launch fails if that is too small.
    pub fn with_scratch(self, scratch: &'a mut Scratch) -> Self {
        Self { scratch: Some(scratch), ..self }
    }

    fn needs(&self) -> Needs<3> {
        let [keys, values] = match self.keys {
            KeysAndValues::Plain { keys, values } | KeysAndValues::Ragged { keys, values, .. } => {
                [keys, values].map(repack::bytes_for)
            }
            KeysAndValues::Paged { .. } => [0; 2],
        };
        Needs { parts: [repack::bytes_for(self.queries), keys, values], has_counters: false }
    }

    /// Queues it, and stores the results to `out`, which must have the queries' shape.
    pub fn store(mut self, stream: &Stream, mut out: MatrixMut<'_, T>) -> Result<()> {
        let ([sequences, mut heads, mut tokens, head], [_, key_heads, key_tokens, _]) = self.check(&out)?;
        if self.queries.shape().contains(&0) || sequences == 0 {
            return Ok(());
        }
        if tokens == 1 && self.starts.is_none() {
            // A single query sees every key, so the heads that share their keys can be the rows of one tile.
            let shape = [sequences, key_heads, heads / key_heads, head];
            let strides = |[of_sequence, of_head, _, of_element]: [usize; 4]| {
                [of_sequence, of_head.wrapping_mul(shape[2]), of_head, of_element]
            };
            let (of_queries, of_out) = (strides(self.queries.strides()), strides(out.strides()));
            (self.queries, out, self.is_causal) =
                (self.queries.restrided(shape, of_queries)?, out.restrided(shape, of_out)?, false);
            (heads, tokens) = (shape[1], shape[2]);
        }

        let (needs, Self { ops, queries, starts, keys, is_causal, scale, log_sums, scratch }) = (self.needs(), self);
        let is_paged = matches!(keys, KeysAndValues::Paged { .. });
        let jobs = |variant: &Variant<T>| sequences * heads * tokens.div_ceil(variant.queries());
        let nanos = |variant: &&Variant<T>| {
            estimate(variant, jobs(variant), ops.multiprocessors, [tokens, key_tokens], is_causal, is_paged)
        };
        let variant = ops.attention.for_head(head).min_by_key(nanos).expect("the head has been checked");
        let schedule = Schedule {
            sequences: sequences as u32,
            heads: heads as u32,
            heads_per_key: (heads / key_heads) as u32,
            scale: scale.unwrap_or(1.0 / (head as f32).sqrt()),
            is_causal: is_causal.into(),
            is_paired: (is_causal && sequences > 1 && jobs(variant) > ops.multiprocessors).into(),
        };
        let blocks = if starts.is_some() { ops.multiprocessors } else { jobs(variant).min(ops.multiprocessors) };
        let config = LaunchConfig::new(blocks as u32, (variant.groups + 1) * GROUP_THREADS)
            .with_shared_memory(variant.shared_bytes());

        let (no_starts, mut no_sums) = (stream.alloc(0)?, stream.alloc(0)?);
        let (starts, mut log_sums) = (starts.unwrap_or(no_starts.view(..)?), log_sums.unwrap_or(no_sums.view_mut(..)?));
        needs.lend(stream, scratch, |_, [query_room, key_room, value_room]| {
            let (mut query_room, mut key_room, mut value_room) =
                (query_room.cast()?, key_room.cast()?, value_room.cast()?);
            let queries = ops.repacker.aligned(stream, queries, &mut query_room)?.with_box_rows(variant.queries())?;
            let (keys, values, key_starts) = match keys {
                KeysAndValues::Plain { keys, values } => (keys, values, no_starts.view(..)?),
                KeysAndValues::Ragged { keys, values, starts } => (keys, values, starts),
                KeysAndValues::Paged { keys, values, tables, lengths } => {
                    let (page_rows, table_len) = (keys.shape()[1], tables.len() / sequences);
                    let rows = (8..=variant.keys as usize).rfind(|&rows| {
                        rows % 8 == 0 && [page_rows, variant.keys as usize].iter().all(|all| all % rows == 0)
                    });
                    let (keys, values) =
                        (keys.with_box_rows(rows.unwrap_or(8))?, values.with_box_rows(rows.unwrap_or(8))?);
                    let arguments =
                        (schedule, queries, &starts, out, &mut log_sums, keys, values, &tables, table_len, &lengths);
                    return stream.launch(&variant.paged, config, arguments);
                }
            };
            let keys = ops.repacker.aligned(stream, keys, &mut key_room)?.with_box_rows(variant.keys as usize)?;
            let values = ops.repacker.aligned(stream, values, &mut value_room)?.with_box_rows(variant.keys as usize)?;
            stream.launch(
                &variant.plain,
                config,
                (schedule, queries, &starts, out, &mut log_sums, keys, values, &key_starts),
            )
        })
    }

    /// Returns the shapes of the queries and of the keys, as [`KeysAndValues::shape`] gives them.
    fn check(&self, out: &MatrixMut<'_, T>) -> Result<([usize; 4], [usize; 4])> {
        let (stored, keys) = (self.queries.shape(), self.keys.shape()?);
        let queries = self.starts.map_or(Ok(stored), |starts| ragged_shape(self.queries, starts))?;
        let rows = stored[..3].iter().fold(1usize, |rows, &extent| rows.saturating_mul(extent));
        Err(Error::invalid(if ![64, 128].contains(&queries[3]) {
            format!("attention takes heads of 64 or 128 elements, not {}", queries[3])
        } else if (queries[0], queries[3]) != (keys[0], keys[3]) {
            format!(
                "the queries have {} sequences and heads of {}, and the keys {} and {}",
                queries[0], queries[3], keys[0], keys[3]
            )
        } else if !queries[1].is_multiple_of(keys[1]) {
            format!("{} heads of queries cannot share {} heads of keys equally", queries[1], keys[1])
        } else if out.shape() != stored {
            format!("the queries have the shape {stored:?}, and their results {:?}", out.shape())
        } else if let Some(log_sums) = self.log_sums.as_ref().filter(|log_sums| log_sums.len() != rows) {
            format!("{rows} queries have as many log-sum-exps, not {}", log_sums.len())
        } else if let Some(scale) = self.scale.filter(|&scale| !(scale.is_normal() && scale > 0.0)) {
            format!("attention's scale is a finite number above zero, not {scale}")
        } else if rows >= 1 << 31 || queries[0] >= 1 << 31 {
            format!("attention takes under 2^31 queries in all its heads, and {stored:?} has more")
        } else {
            return Ok((queries, keys));
        }))
    }
}

/// A model of an H200, in nanoseconds, given about how many queries and keys each sequence has.
fn estimate<T: AttentionType>(
    variant: &Variant<T>,
    jobs: usize,
    multiprocessors: usize,
    [queries, keys]: [usize; 2],
    is_causal: bool,
    is_paged: bool,
) -> u64 {
    // More groups hide more of one another's softmax.
    let for_each_key = [0.0, 1.7, 2.1, 2.7][variant.groups as usize];
    let step = f64::from(variant.keys) * for_each_key + if is_paged { 70.0 } else { 0.0 };
    let steps = |keys: usize| (keys.div_ceil(variant.keys as usize) as f64 + f64::from(variant.groups) / 2.0) * step;
    let longest = steps(keys);
    let all = match is_causal {
        true => jobs as f64 / multiprocessors as f64 * steps(keys.saturating_sub(queries / 2) + variant.queries() / 2),
        false => jobs.div_ceil(multiprocessors) as f64 * longest,
    };
    all.max(longest) as u64
}
