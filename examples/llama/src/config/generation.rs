//! The keys of transformers' `GenerationConfig`.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::keys::{Keys, Unsupported};

/// Those that [`Generation::take`] reads one by one.
const HONOURED: &[&str] = &[
    "eos_token_id",
    "repetition_penalty",
    "use_cache",
    "cache_implementation",
    "prefill_chunk_size",
    "top_k",
    "top_p",
];

/// As `top_k` and `top_p` do, these leave unlikely tokens out of a draw, so they do nothing to a greedy pick.
const OTHER_CUTOFFS: &[Unsupported] =
    &[("min_p", &["0"]), ("top_h", &[]), ("typical_p", &["1"]), ("epsilon_cutoff", &["0"]), ("eta_cutoff", &["0"])];

const UNSUPPORTED: &[Unsupported] = &[
    // Other searches.
    ("num_beams", &["1"]),
    ("num_return_sequences", &["1"]),
    ("penalty_alpha", &["0"]),
    ("dola_layers", &[]),
    ("constraints", &[]),
    ("force_words_ids", &[]),
    ("token_healing", &["false"]),
    // Speculation.
    ("use_mtp", &["false"]),
    ("prompt_lookup_num_tokens", &[]),
    ("assistant_early_exit", &[]),
    ("is_assistant", &["false"]),
    // Changes to the logits.
    ("guidance_scale", &["1"]),
    ("sequence_bias", &[]),
    ("encoder_repetition_penalty", &["1"]),
    ("no_repeat_ngram_size", &["0"]),
    ("encoder_no_repeat_ngram_size", &["0"]),
    ("bad_words_ids", &["[]"]),
    ("suppress_tokens", &["[]"]),
    ("begin_suppress_tokens", &["[]"]),
    ("forced_bos_token_id", &[]),
    ("force_bos_token_to_be_generated", &["false"]),
    ("forced_eos_token_id", &[]),
    ("exponential_decay_length_penalty", &[]),
    ("watermarking_config", &[]),
    // Other endings. `min_length` counts the prompt, which is never empty.
    ("min_length", &["0", "1"]),
    ("min_new_tokens", &["0"]),
    ("max_time", &[]),
    ("stop_strings", &["[]"]),
];

#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // A request sets these, as the arguments of transformers' `generate` do.
    "do_sample", "temperature", "max_length", "max_new_tokens",
    // A prompt is never empty or padded.
    "bos_token_id", "pad_token_id", "decoder_start_token_id",
    // Only a search or a speculation that is refused would read these.
    "early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_ensemble_weight",
    "assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size", "speculation_type",
    // These keep the softmax of finite logits as it is.
    "renormalize_logits", "remove_invalid_values",
    // How transformers runs, and what else it returns.
    "cache_config", "max_cache_len", "compile_config", "disable_compile", "continuous_batching_config",
    "output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate",
    "_from_model_config", "_commit_hash",
];

/// How a checkpoint asks for its tokens to be picked.
#[derive(Clone, Debug)]
pub struct Generation {
    /// The tokens that end a text.
    pub end_tokens: Vec<u32>,
    /// See [`kernels::sampling::sample()`].
    pub repetition_penalty: f32,
    /// Those that it has set.
    pub cutoffs: Cutoffs,
    /// Describes each other key that would leave unlikely tokens out of a draw.
    pub other_cutoffs: Vec<String>,
    pub(super) cache: CacheKind,
}

/// Which tokens a draw leaves out. Top-k comes first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cutoffs {
    /// Keeps only so many of the likeliest, or with 0, all.
    pub top_k: Option<usize>,
    /// Keeps the fewest of the likeliest that have this much of the probability, from 0 to 1.
    pub top_p: Option<f32>,
}

impl Cutoffs {
    /// These, and where one is not set, that of `defaults`.
    pub fn or(self, defaults: Self) -> Self {
        Self { top_k: self.top_k.or(defaults.top_k), top_p: self.top_p.or(defaults.top_p) }
    }
}

/// Which passes attend through the cache in transformers, and so through its [`Window`](super::Window).
#[derive(Clone, Copy, Debug)]
pub(super) enum CacheKind {
    None,
    ForSteps,
    ForPromptsToo,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is neither a number nor a list of them")]
enum Tokens {
    One(i64),
    Several(Vec<i64>),
}

impl Generation {
    /// Whether tokens that a sequence already has are penalized.
    pub fn has_penalty(&self) -> bool {
        self.repetition_penalty != 1.0
    }

    /// Every key that [`Self::take`] takes.
    pub(super) fn keys() -> impl Iterator<Item = &'static str> {
        OTHER_CUTOFFS.iter().chain(UNSUPPORTED).map(|(key, _)| key).chain(HONOURED).chain(HARMLESS).copied()
    }

    pub(super) fn take(keys: &mut Keys) -> Result<Self> {
        keys.refuse(UNSUPPORTED)?;
        keys.ignore(HARMLESS);

        let end_tokens = match keys.take("eos_token_id")? {
            None => Vec::new(),
            Some(Tokens::One(token)) => vec![token],
            Some(Tokens::Several(tokens)) => tokens,
        };
        let repetition_penalty: f32 = keys.take("repetition_penalty")?.unwrap_or(1.0);
        ensure!(repetition_penalty.is_normal() && repetition_penalty > 0.0, "`repetition_penalty` must be positive");

        let implementation = keys.take::<String>("cache_implementation")?;
        let implementation = implementation.as_deref().unwrap_or("dynamic");
        ensure!(implementation != "quantized", "`cache_implementation` is \"quantized\", which is not supported");
        let is_dynamic = matches!(implementation, "dynamic" | "offloaded" | "hybrid");
        let cache = match (keys.take("use_cache")?, keys.take::<usize>("prefill_chunk_size")?) {
            (Some(false), _) => CacheKind::None,
            (_, None) if is_dynamic => CacheKind::ForSteps,
            _ => CacheKind::ForPromptsToo,
        };
        Ok(Self {
            // Some configs have -1 for none.
            end_tokens: end_tokens.into_iter().filter_map(|token| token.try_into().ok()).collect(),
            repetition_penalty,
            // Some have -1 for no `top_k` too.
            cutoffs: Cutoffs {
                top_k: keys.take::<i64>("top_k")?.and_then(|k| k.try_into().ok()),
                top_p: keys.take("top_p")?,
            },
            other_cutoffs: keys.take_in_effect(OTHER_CUTOFFS),
            cache,
        })
    }
}
