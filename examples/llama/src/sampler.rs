//! Picking a batch's tokens on the device.

use anyhow::Context;
use kernels::sampling::{Sampling, THREADS, sample, sample_among, score, seen_bit, seen_words};
use tidegate::{Buffer, LaunchConfig, Result};
use tidegate_ops::{Direction, Ops};

use crate::config::Cutoffs;
use crate::model::{Model, Pass};

/// What the kernels of [`kernels::sampling`] need for one batch.
pub struct Sampler<'a> {
    model: &'a Model,
    sampling: Sampling,
    /// Empty unless the model has a repetition penalty.
    seen: Buffer<u32>,
    /// None if every token can be picked.
    likeliest: Option<Likeliest<'a>>,
}

/// Each sequence's scores, and the highest of those with their tokens.
struct Likeliest<'a> {
    ops: &'a Ops,
    top_p: f32,
    all_scores: Buffer<f32>,
    scores: Buffer<f32>,
    candidates: Buffer<u64>,
}

impl<'a> Sampler<'a> {
    pub fn new(model: &'a Model, sampling: Sampling, cutoffs: Cutoffs, prompts: &[Vec<u32>]) -> anyhow::Result<Self> {
        let (Model { config, stream, kernels, .. }, mut seen) = (model, Vec::new());
        let vocabulary = config.vocabulary as u32;
        if config.generation.has_penalty() {
            seen.resize(prompts.len() * seen_words(vocabulary), 0);
            for (sequence, prompt) in prompts.iter().enumerate() {
                for (word, bit) in prompt.iter().map(|&token| seen_bit(vocabulary, sequence, token)) {
                    seen[word] |= bit;
                }
            }
        }

        let top_k = cutoffs.top_k.filter(|&k| k > 0).map_or(config.vocabulary, |k| k.min(config.vocabulary));
        let (top_p, mut likeliest) = (cutoffs.top_p.unwrap_or(1.0), None);
        if sampling.temperature > 0.0 && (top_k < config.vocabulary || top_p < 1.0) {
            let needs = "top-k and top-p need compute capability 8.0. Give --full-softmax, and neither of them, to draw from all tokens";
            likeliest = Some(Likeliest {
                ops: &kernels.tiled.as_ref().context(needs)?.ops,
                top_p,
                all_scores: stream.alloc(prompts.len() * config.vocabulary)?,
                scores: stream.alloc(prompts.len() * top_k)?,
                candidates: stream.alloc(prompts.len() * top_k)?,
            });
        }
        Ok(Self { model, sampling, seen: stream.upload(&seen)?, likeliest })
    }

    /// Turns a pass with one token of each sequence into the next such pass.
    pub fn sample(&mut self, logits: &Buffer<f32>, pass: &mut Pass<'_>) -> Result<()> {
        let (Model { config, stream, kernels, .. }, Pass { tokens, positions, .. }) = (self.model, pass);
        let (penalty, vocabulary) = (config.generation.repetition_penalty, config.vocabulary as u32);
        let shape = LaunchConfig::new(tokens.len() as u32, THREADS);
        let (sampling, seen) = (self.sampling, &mut self.seen);
        let Some(Likeliest { ops, top_p, all_scores, scores, candidates }) = &mut self.likeliest else {
            let arguments = sample::Args { sampling, penalty, vocabulary, logits, seen, tokens, positions };
            return stream.launch(&kernels.sample, shape, arguments);
        };

        let each = LaunchConfig::for_elements(all_scores.len());
        stream.launch(
            &kernels.score,
            each,
            score::Args { penalty, vocabulary, logits, seen: &*seen, scores: &mut *all_scores },
        )?;
        ops.top_k_rows(Direction::Descending, tokens.len(), all_scores, scores, candidates)?.run(stream)?;
        let (top_p, scores, candidates) = (*top_p, &*scores, &*candidates);
        let arguments = sample_among::Args { sampling, top_p, vocabulary, scores, candidates, seen, tokens, positions };
        stream.launch(&kernels.sample_among, shape, arguments)
    }
}
