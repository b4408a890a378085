//! Picking a batch's tokens on the device.

use kernels::sampling::{Sampling, THREADS, sample, seen_bit, seen_words};
use tidegate::{Buffer, LaunchConfig, Result};

use crate::model::{Model, Pass};

/// What [`kernels::sampling::sample()`] needs for one batch.
pub struct Sampler<'a> {
    model: &'a Model,
    sampling: Sampling,
    /// Empty unless the model has a repetition penalty.
    seen: Buffer<u32>,
}

impl<'a> Sampler<'a> {
    pub fn new(model: &'a Model, sampling: Sampling, prompts: &[Vec<u32>]) -> Result<Self> {
        let (vocabulary, mut seen) = (model.config.vocabulary as u32, Vec::new());
        if model.config.generation.has_penalty() {
            seen.resize(prompts.len() * seen_words(vocabulary), 0);
            for (sequence, prompt) in prompts.iter().enumerate() {
                for (word, bit) in prompt.iter().map(|&token| seen_bit(vocabulary, sequence, token)) {
                    seen[word] |= bit;
                }
            }
        }
        Ok(Self { model, sampling, seen: model.stream.upload(&seen)? })
    }

    /// Turns a pass with one token of each sequence into the next such pass.
    pub fn sample(&mut self, logits: &Buffer<f32>, pass: &mut Pass<'_>) -> Result<()> {
        let (Model { config, stream, kernels, .. }, Pass { tokens, positions, .. }) = (self.model, pass);
        let (penalty, vocabulary) = (config.generation.repetition_penalty, config.vocabulary as u32);
        let shape = LaunchConfig::new(tokens.len() as u32, THREADS);
        let (sampling, seen) = (self.sampling, &mut self.seen);
        let arguments = sample::Args { sampling, penalty, vocabulary, logits, seen, tokens, positions };
        stream.launch(&kernels.sample, shape, arguments)
    }
}
