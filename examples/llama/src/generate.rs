//! The loop that turns a batch of prompts into tokens.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub use kernels::sampling::Sampling;

use crate::cache::Cache;
use crate::config::{Config, Cutoffs};
use crate::disaggregate::Prefiller;
use crate::model::Model;
use crate::sampler::Sampler;

/// How many steps are queued beyond the one whose tokens the host is reading, so that the GPU never waits for it.
const STEPS_AHEAD: usize = 2;

/// What to generate.
#[derive(Clone, Debug)]
pub struct Request {
    /// The batch.
    pub prompts: Vec<Vec<u32>>,
    /// The most tokens to add to each.
    pub tokens: NonZeroUsize,
    /// How they are picked.
    pub sampling: Sampling,
    /// Whether a sequence goes on after a token that ends a text.
    pub ignore_end: bool,
    /// Those that are set replace the checkpoint's.
    pub cutoffs: Cutoffs,
    /// Whether to ignore all the checkpoint's [cutoffs](crate::config::Generation::cutoffs).
    pub ignore_cutoffs: bool,
}

impl Request {
    /// Fails unless such a model can serve it as transformers would.
    pub fn check(&self, config: &Config) -> Result<()> {
        let cutoffs = &config.generation.other_cutoffs;
        ensure!(
            self.sampling.temperature == 0.0 || self.ignore_cutoffs || cutoffs.is_empty(),
            "the model's {}, which is not supported. Give --full-softmax to ignore the model's cutoffs",
            cutoffs.join(" and ")
        );
        let top_p = self.cutoffs_for(config).top_p.filter(|_| self.sampling.temperature > 0.0).unwrap_or(1.0);
        ensure!((0.0..=1.0).contains(&top_p), "`top_p` is {top_p}, and must be from 0 to 1");
        ensure!(!self.prompts.is_empty(), "there is no prompt");
        self.prompts.iter().try_for_each(|prompt| config.check_prompt(prompt, self.tokens.get()))
    }

    fn cutoffs_for(&self, config: &Config) -> Cutoffs {
        if self.ignore_cutoffs { self.cutoffs } else { self.cutoffs.or(config.generation.cutoffs) }
    }
}

/// What has followed one prompt.
#[derive(Clone, Debug, Default)]
pub struct Continuation {
    /// With the token that ended it, if one did.
    pub tokens: Vec<u32>,
    /// Whether no more will come.
    pub is_complete: bool,
    /// The model's logits for the first token, before any penalty. They are set last.
    pub first_logits: Vec<f32>,
    /// From the start of the prompts to the first token on the host.
    pub first_token_time: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
}

impl Continuation {
    /// The mean time of each token after the first, if there were any.
    pub fn token_time(&self) -> Option<Duration> {
        self.decode_time.checked_div(self.tokens.len().saturating_sub(1) as u32)
    }
}

/// Continues each prompt, and calls `show` whenever there are new tokens. A `prefiller` runs the prompts in place of `model`.
pub async fn generate(
    model: &Model,
    request: &Request,
    mut prefiller: Option<Prefiller>,
    mut show: impl FnMut(&[Continuation]) -> Result<()>,
) -> Result<Vec<Continuation>> {
    let (Model { config, stream, .. }, Request { prompts, sampling, .. }) = (model, request);
    let (steps, lengths) = (request.tokens.get(), |step: usize| prompts.iter().map(move |prompt| prompt.len() + step));
    request.check(config)?;

    // A step reads its tokens and positions from the device and leaves the next there, so one graph serves them all.
    let mut cache = Cache::new(stream, config, &Vec::from_iter(lengths(steps - 1)))?;
    let last_positions = Vec::from_iter(lengths(0).map(|len| len as u32 - 1));
    let mut pass = model.pass(&cache, 0..prompts.len(), &vec![0; prompts.len()], &last_positions)?;
    let mut first_logits = stream.alloc(prompts.len() * model.logits_len())?;
    let mut logits = stream.alloc(first_logits.len())?;
    let mut sampler = Sampler::new(model, *sampling, request.cutoffs_for(config), prompts)?;
    let (step, ()) = stream.capture(|_| {
        model.forward(&mut pass, &mut cache, &mut |_| Ok(()))?;
        model.unembed(&mut pass, &mut logits)?;
        sampler.sample(&logits, &mut pass)
    })?;
    stream.synchronize_async().await?;

    let start = Instant::now();
    cache.take_pages(stream, lengths(0))?;
    let rows = first_logits.view_mut(..)?.into_chunks(model.logits_len())?;
    match &mut prefiller {
        Some(prefiller) => prefiller.prefill(stream, prompts, &mut cache, rows).await?,
        None => {
            for (sequence, (prompt, mut row)) in prompts.iter().zip(rows).enumerate() {
                model.prefill(&mut cache, sequence, prompt, &mut row, &mut |_| Ok(()))?;
            }
        }
    }
    sampler.sample(&first_logits, &mut pass)?;

    let mut continuations = vec![Continuation::default(); prompts.len()];
    let (mut downloads, mut queued) = (VecDeque::from([stream.download_async(&pass.tokens)]), 1);
    while !continuations.iter().all(|it| it.is_complete) {
        while queued < steps && downloads.len() <= STEPS_AHEAD {
            cache.grow(stream, lengths(queued))?;
            stream.replay(&step)?;
            downloads.push_back(stream.download_async(&pass.tokens));
            queued += 1;
        }
        let tokens = downloads.pop_front().expect("the last step completes every sequence").await?;
        let now = start.elapsed();
        for (continuation, token) in continuations.iter_mut().zip(tokens).filter(|(it, _)| !it.is_complete) {
            if continuation.tokens.is_empty() {
                continuation.first_token_time = now;
            }
            continuation.tokens.push(token);
            continuation.decode_time = now - continuation.first_token_time;
            continuation.is_complete = continuation.tokens.len() == steps
                || !request.ignore_end && config.generation.end_tokens.contains(&token);
        }
        show(&continuations)?;
    }

    let first_logits = stream.download_async(&first_logits).await?;
    ensure!(
        first_logits.iter().all(|logit| logit.is_finite()),
        "the logits have overflowed, so the weights must be damaged"
    );
    for (continuation, row) in continuations.iter_mut().zip(first_logits.chunks(model.logits_len())) {
        continuation.first_logits = row[..config.vocabulary].to_vec();
    }
    Ok(continuations)
}
