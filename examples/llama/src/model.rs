//! The forward pass.

use std::ops::Range;
use std::path::Path;

use kernels::attention::{Layout, attend};
use kernels::layer::{embed, gate, project_back, project_heads, unembed};
use kernels::matrix::TILE_ROWS;
use kernels::norm::Norm;
use tidegate::{Buffer, Device, LaunchConfig, PageSet, Result, Stream, Writable, bf16};

use crate::cache::Cache;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::launch::{Attention, Kernels};
use crate::padded;
use crate::weights::{Matrix, Weights};

/// The most tokens of a prompt that one pass takes, which bounds the memory of its activations.
const MAX_PASS_TOKENS: usize = 2048;

/// A model on a device.
#[derive(Debug)]
pub struct Model {
    /// Its shape.
    pub config: Config,
    /// Where it queues its work.
    pub stream: Stream,
    /// Its kernels.
    pub kernels: Kernels,
    weights: Weights,
}

/// The same number of tokens from each of some sequences, and their activations.
pub(crate) struct Pass {
    pub tokens: Buffer<u32>,
    pub positions: Buffer<u32>,
    sequences: Range<usize>,
    layout: Layout,
    attention: Attention,
    residual: Residual,
    queries: Buffer<bf16>,
    attended: Buffer<bf16>,
    hidden: Buffer<bf16>,
}

/// See [`kernels::norm`].
struct Residual {
    values: Buffer<f32>,
    gained: Buffer<bf16>,
    squares: Buffer<f32>,
}

/// Is called with each layer's pages, which are complete once the work queued so far has run.
pub(crate) type AfterLayer<'a> = &'a mut dyn FnMut(&PageSet<bf16>) -> Result<()>;

impl Model {
    /// Loads the checkpoint in `folder`.
    pub fn load(device: &Device, config: Config, folder: &Path) -> anyhow::Result<Self> {
        let (checkpoint, stream) = (Checkpoint::open(folder)?, device.stream()?);
        let (kernels, weights) = (Kernels::load(device, &config)?, Weights::load(&stream, &config, &checkpoint)?);
        checkpoint.check_all_used()?;
        Ok(Self { config, stream, kernels, weights })
    }

    /// Runs a prompt, whose sequence has its pages, and leaves the logits of the token that follows it.
    pub(crate) fn prefill(
        &self,
        cache: &mut Cache,
        sequence: usize,
        prompt: &[u32],
        logits: &mut impl Writable<f32>,
        after_layer: AfterLayer<'_>,
    ) -> Result<()> {
        for (number, tokens) in prompt.chunks(MAX_PASS_TOKENS).enumerate() {
            let (start, end) = (number * MAX_PASS_TOKENS, number * MAX_PASS_TOKENS + tokens.len());
            let mut pass =
                self.pass(cache, sequence..sequence + 1, tokens, &Vec::from_iter(start as u32..end as u32))?;
            if end < prompt.len() {
                self.forward(&mut pass, cache, &mut |_| Ok(()))?;
            } else {
                self.forward(&mut pass, cache, after_layer)?;
                self.unembed(&pass, logits)?;
            }
        }
        Ok(())
    }

    pub(crate) fn forward(&self, pass: &mut Pass, cache: &mut Cache, after_layer: AfterLayer<'_>) -> Result<()> {
        let (Self { stream, kernels, weights, .. }, norm) = (self, self.norm());
        let Pass { tokens, positions, sequences, layout, attention, residual, queries, attended, hidden } = pass;
        let tables = cache.tables.view(sequences.start * cache.table_len..sequences.end * cache.table_len)?;
        let (count, products) = (tokens.len(), kernels.products_for(tokens.len()));
        let gain_before = |layer: usize| weights.layers.get(layer).map_or(&weights.last_gain, |it| &it.attention_gain);
        let (layout, positions, tables) = (*layout, &*positions, &tables);
        let add = |matrix: &Matrix, x: &Buffer<bf16>, gain: &Buffer<bf16>, residual: &mut Residual| {
            let (Residual { values, gained, squares }, columns) = (residual, matrix.columns as u32);
            let arguments = project_back::Args { weights: &matrix.elements, x, columns, gain, values, gained, squares };
            stream.launch(&products.project_back, products.shape(matrix, count), arguments)
        };

        let (Residual { values, gained, squares }, embedding) = (&mut *residual, &weights.embedding.elements);
        let shape = LaunchConfig::new(count as u32, (weights.embedding.columns as u32 / 2).min(1024));
        let arguments = embed::Args { embedding, tokens: &*tokens, gain: gain_before(0), values, gained, squares };
        stream.launch(&kernels.embed, shape, arguments)?;

        for (number, (layer, pages)) in weights.layers.iter().zip(&mut cache.layers).enumerate() {
            let arguments = project_heads::Args {
                weights: &layer.qkv.elements,
                norm,
                gained: &residual.gained,
                squares: &residual.squares,
                layout,
                frequencies: &weights.frequencies,
                positions,
                tables,
                queries: &mut *queries,
                cache: &mut *pages,
            };
            stream.launch(&products.project_heads, products.shape(&layer.qkv, count), arguments)?;

            let arguments = attend::Args {
                layout,
                queries: &*queries,
                positions,
                tables,
                cache: &mut *pages,
                parts: &mut attention.parts,
                arrivals: &mut attention.arrivals,
                out: &mut *attended,
            };
            stream.launch(&kernels.attend, attention.shape, arguments)?;
            after_layer(pages)?;
            add(&layer.output, attended, &layer.mlp_gain, residual)?;

            let arguments = gate::Args {
                weights: &layer.gate_up.elements,
                norm,
                gained: &residual.gained,
                squares: &residual.squares,
                row_len: layer.down.columns,
                hidden: &mut *hidden,
            };
            stream.launch(&products.gate, products.shape(&layer.gate_up, count), arguments)?;
            add(&layer.down, hidden, gain_before(number + 1), residual)?;
        }
        Ok(())
    }

    /// Leaves the logits that follow each sequence of a pass, which has either one sequence or one token of each.
    pub(crate) fn unembed(&self, pass: &Pass, logits: &mut impl Writable<f32>) -> Result<()> {
        let matrix = self.weights.unembedding.as_ref().unwrap_or(&self.weights.embedding);
        let (count, products) = (pass.sequences.len(), self.kernels.products_for(pass.sequences.len()));
        let start = (pass.tokens.len() - count) * matrix.columns;
        let arguments = unembed::Args {
            weights: &matrix.elements,
            norm: self.norm(),
            gained: &pass.residual.gained.view(start..)?,
            squares: &pass.residual.squares.view(start / TILE_ROWS..)?,
            row_len: matrix.rows,
            logits,
        };
        self.stream.launch(&products.unembed, products.shape(matrix, count), arguments)
    }

    pub(crate) fn pass(
        &self,
        cache: &Cache,
        sequences: Range<usize>,
        tokens: &[u32],
        positions: &[u32],
    ) -> Result<Pass> {
        let (Self { config, stream, .. }, count) = (self, tokens.len());
        let (layout, width) = (cache.layout(config, count / sequences.len()), padded(config.width));
        Ok(Pass {
            tokens: stream.upload(tokens)?,
            positions: stream.upload(positions)?,
            attention: Attention::new(stream, layout, sequences.len())?,
            sequences,
            layout,
            residual: Residual {
                values: stream.alloc(count * width)?,
                gained: stream.alloc(count * width)?,
                squares: stream.alloc(count * width / TILE_ROWS)?,
            },
            queries: stream.alloc(count * layout.queries_len())?,
            // No kernel writes its padding.
            attended: stream.alloc_zeroed(count * layout.queries_len())?,
            hidden: stream.alloc(count * padded(config.hidden_width))?,
        })
    }

    /// The length of one token's logits on the device.
    pub(crate) fn logits_len(&self) -> usize {
        padded(self.config.vocabulary)
    }

    fn norm(&self) -> Norm {
        Norm { width: self.config.width as u32, epsilon: self.config.epsilon }
    }
}
