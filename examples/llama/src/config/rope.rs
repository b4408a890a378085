//! The rotary positions' parameters, in their old spellings and their new.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};

use crate::keys::{Keys, Unsupported};

/// The last two give each type of layer its own parameters.
const UNSUPPORTED: &[Unsupported] =
    &[("partial_rotary_factor", &["1"]), ("full_attention", &[]), ("sliding_attention", &[])];

/// The keys of every scaling. transformers ignores those that are not of the one in use.
#[rustfmt::skip]
const SCALING_KEYS: &[&str] = &[
    "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings", "attention_factor",
    "beta_fast", "beta_slow", "long_factor", "short_factor", "mrope_section", "mscale", "mscale_all_dim", "truncate",
];

/// Takes the rope's keys from a model's `config`. See [`Config::frequencies`](super::Config::frequencies).
pub fn frequencies(config: &mut Keys, head_size: usize, context: usize, saved_by: Option<&str>) -> Result<Vec<f32>> {
    let (name, mut rope) = match (config.take::<Keys>("rope_scaling")?, config.take("rope_parameters")?) {
        (Some(scaling), _) if !scaling.0.is_empty() => ("rope_scaling", scaling),
        (_, parameters) => ("rope_parameters", parameters.unwrap_or_default()),
    };
    // As in transformers, the theta at the top level is only a default, while the original context there overrides.
    let (theta, original_context) = (config.take("rope_theta")?, config.take("original_max_position_embeddings")?);

    let read = || {
        rope.refuse(UNSUPPORTED)?;
        let theta: f32 = rope.take("rope_theta")?.or(theta).unwrap_or(10_000.0);
        let plain = (0..head_size / 2).map(|pair| theta.powf((2 * pair) as f32 / head_size as f32).recip());
        let kind = rope.take::<String>("rope_type")?.or(rope.take("type")?);
        let frequencies: Vec<_> = match kind.as_deref().unwrap_or("default") {
            "default" => plain.collect(),
            "llama3" => {
                let inner_context = rope.take("original_max_position_embeddings")?;
                let scale = llama3_scaling(&mut rope, original_context.or(inner_context).unwrap_or(context as f32))?;
                plain.map(scale).collect()
            }
            other => bail!("`rope_type` says that the rope scaling is {other}, and only llama3 is supported"),
        };
        ensure!(frequencies.iter().all(|it| it.is_finite() && *it > 0.0), "`rope_theta` and `factor` must be positive");
        rope.ignore(SCALING_KEYS);
        rope.finish(saved_by)?;
        Ok(frequencies)
    };
    read().with_context(|| format!("in `{name}`"))
}

/// Slows the dimensions that rotate only a few times in the original context, and leaves the quick ones alone.
fn llama3_scaling(rope: &mut Keys, original_context: f32) -> Result<impl Fn(f32) -> f32> {
    let factor: f32 = rope.require("factor")?;
    let (low, high): (f32, f32) = (rope.require("low_freq_factor")?, rope.require("high_freq_factor")?);
    Ok(move |frequency: f32| {
        let kept = match original_context * frequency / TAU {
            rotations if rotations < low => 0.0,
            rotations if rotations > high => 1.0,
            rotations => (rotations - low) / (high - low),
        };
        frequency * (kept + (1.0 - kept) / factor)
    })
}
