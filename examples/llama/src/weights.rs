//! A model's weights on the device, row by row, in the order of rows that the kernels want.

use anyhow::Result;
use kernels::maths::GATE_RUN;
use tidegate::{Buffer, Stream, bf16};

use crate::checkpoint::{Checkpoint, Tensor};
use crate::config::Config;
use crate::padded;

/// The host arranges this many elements in pinned memory while the previous chunk is being copied.
const CHUNK_LEN: usize = 4 << 20;

#[derive(Debug)]
pub struct Weights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub last_gain: Buffer<bf16>,
    /// Unless the embedding serves.
    pub unembedding: Option<Matrix>,
    pub frequencies: Buffer<f32>,
}

#[derive(Debug)]
pub struct Layer {
    pub attention_gain: Buffer<bf16>,
    pub qkv: Matrix,
    pub output: Matrix,
    pub mlp_gain: Buffer<bf16>,
    pub gate_up: Matrix,
    pub down: Matrix,
}

/// Its sizes include the padding.
#[derive(Debug)]
pub struct Matrix {
    pub elements: Buffer<bf16>,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    /// What activations are multiplied by.
    pub fn transposed(&self) -> tidegate::Result<tidegate::Matrix<'_, bf16>> {
        Ok(self.elements.matrix(self.rows, self.columns)?.transposed())
    }
}

impl Weights {
    pub fn load(stream: &Stream, config: &Config, checkpoint: &Checkpoint) -> Result<Self> {
        const EMBEDDING: &str = "model.embed_tokens.weight";
        const UNEMBEDDING: &str = "lm_head.weight";

        let loader = Loader { stream, config, checkpoint };
        let table = |name| loader.plain(name, [config.vocabulary, config.width]);
        // Of two tied tensors, either may be the one that was saved.
        let (embedding, unembedding) = match (config.is_tied, checkpoint.has(EMBEDDING), checkpoint.has(UNEMBEDDING)) {
            (true, _, false) => (table(EMBEDDING)?, None),
            (true, false, true) => (table(UNEMBEDDING)?, None),
            _ => (table(EMBEDDING)?, Some(table(UNEMBEDDING)?)),
        };
        Ok(Self {
            embedding,
            layers: (0..config.layers).map(|number| loader.layer(number)).collect::<Result<_>>()?,
            last_gain: loader.gain("model.norm.weight")?,
            unembedding,
            frequencies: stream.upload(&config.frequencies)?,
        })
    }
}

struct Loader<'a> {
    stream: &'a Stream,
    config: &'a Config,
    checkpoint: &'a Checkpoint,
}

impl Loader<'_> {
    fn layer(&self, number: usize) -> Result<Layer> {
        let &Config { width, hidden_width, heads, kv_heads, head_size, .. } = self.config;
        let name = |part: &str| format!("model.layers.{number}.{part}.weight");
        let tensor = |part: &str, rows: usize| self.checkpoint.tensor(&name(part), &[rows, width]);
        let (q_rows, kv_rows) = (heads * head_size, kv_heads * head_size);
        let (q, k, v) = (
            tensor("self_attn.q_proj", q_rows)?,
            tensor("self_attn.k_proj", kv_rows)?,
            tensor("self_attn.v_proj", kv_rows)?,
        );
        let gate_and_up = [tensor("mlp.gate_proj", hidden_width)?, tensor("mlp.up_proj", hidden_width)?];

        // Each dimension in the first half of a head rotates with the same one in the second half.
        let rotating = |row: usize| row / head_size * head_size + row % head_size / 2 + row % 2 * head_size / 2;
        Ok(Layer {
            attention_gain: self.gain(&name("input_layernorm"))?,
            qkv: self.matrix([q_rows + 2 * kv_rows, width], |row| match row.checked_sub(q_rows) {
                None => Some((&q, rotating(row))),
                Some(row) if row < kv_rows => Some((&k, rotating(row))),
                Some(row) => (row < 2 * kv_rows).then_some((&v, row - kv_rows)),
            })?,
            output: self.plain(&name("self_attn.o_proj"), [width, q_rows])?,
            mlp_gain: self.gain(&name("post_attention_layernorm"))?,
            gate_up: self.matrix([2 * padded(hidden_width), width], |row| {
                let (run, within) = (row / GATE_RUN, row % GATE_RUN);
                Some((&gate_and_up[run % 2], run / 2 * GATE_RUN + within)).filter(|&(_, row)| row < hidden_width)
            })?,
            down: self.plain(&name("mlp.down_proj"), [width, hidden_width])?,
        })
    }

    fn gain(&self, name: &str) -> Result<Buffer<bf16>> {
        let tensor = self.checkpoint.tensor(name, &[self.config.width])?;
        let mut gain = vec![bf16::ZERO; padded(self.config.width)];
        tensor.read_row(0, &mut gain)?;
        Ok(self.stream.upload(&gain)?)
    }

    fn plain(&self, name: &str, shape: [usize; 2]) -> Result<Matrix> {
        let tensor = self.checkpoint.tensor(name, &shape)?;
        self.matrix(shape, |row| (row < shape[0]).then_some((&tensor, row)))
    }

    /// `source` says which tensor's row each row is, unless it is padding.
    fn matrix<'a>(
        &self,
        shape: [usize; 2],
        source: impl Fn(usize) -> Option<(&'a Tensor<'a>, usize)>,
    ) -> Result<Matrix> {
        let [rows, columns] = shape.map(padded);
        let (mut elements, chunk_rows) = (self.stream.alloc(rows * columns)?, CHUNK_LEN.div_ceil(columns));
        for (chunk, mut to) in elements.view_mut(..)?.into_chunks(chunk_rows * columns)?.into_iter().enumerate() {
            let mut pinned = self.stream.device().alloc_pinned(to.len())?;
            for (row, values) in pinned.write()?.chunks_mut(columns).enumerate() {
                values.fill(bf16::ZERO);
                source(chunk * chunk_rows + row).map_or(Ok(()), |(tensor, row)| tensor.read_row(row, values))?;
            }
            self.stream.copy(&pinned, &mut to)?;
        }
        Ok(Matrix { elements, rows, columns })
    }
}
