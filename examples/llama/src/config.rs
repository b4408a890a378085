//! A model's `config.json`, in its old spellings and its new.

use std::f32::consts::TAU;
use std::fs;
use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The shape of a model.
#[derive(Clone, Debug)]
pub struct Config {
    /// How many tokens it knows.
    pub vocabulary: usize,
    /// The length of the residual.
    pub width: usize,
    /// The length of the MLP's hidden vector.
    pub hidden_width: usize,
    /// How many layers it has.
    pub layers: usize,
    /// The heads of queries.
    pub heads: usize,
    /// The heads of keys, and of values.
    pub kv_heads: usize,
    /// The dimensions of a head: 64 or 128.
    pub head_size: usize,
    /// The most tokens that it can attend to.
    pub context: usize,
    /// That of its norms.
    pub epsilon: f32,
    /// Whether the embedding serves as the output weights.
    pub is_tied: bool,
    /// For each pair of a head's dimensions, the radians that it turns from one position to the next.
    pub frequencies: Vec<f32>,
    /// The tokens that end a text.
    pub end_tokens: Vec<u32>,
}

/// What is left out has transformers' default.
#[derive(Deserialize)]
struct Saved {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    is_causal: Option<bool>,
    quantization_config: Option<Value>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Map<String, Value>>,
    rope_parameters: Option<Map<String, Value>>,
    eos_token_id: Option<Tokens>,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    #[serde(flatten)]
    rest: Value,
}

#[derive(Deserialize)]
struct Llama3Scaling {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

#[derive(Deserialize)]
struct Generation {
    eos_token_id: Option<Tokens>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` is neither a number nor a list of them")]
enum Tokens {
    One(i64),
    Several(Vec<i64>),
}

/// Reads a file of JSON.
pub(crate) fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(|| format!("cannot use {}", file.display()))
}

impl Config {
    /// Reads a checkpoint's config, and refuses a model that the kernels would get wrong.
    pub fn read(folder: &Path) -> Result<Self> {
        let (file, generation) = (folder.join("config.json"), folder.join("generation_config.json"));
        let kind = &read_json::<Value>(&file)?["model_type"];
        ensure!(kind == "llama", "the `model_type` in {} is {kind}, and only \"llama\" is supported", file.display());
        let mut saved: Saved = read_json(&file)?;
        if generation.exists() {
            saved.eos_token_id = read_json::<Generation>(&generation)?.eos_token_id.or(saved.eos_token_id);
        }
        Self::from_saved(saved).with_context(|| format!("cannot use {}", file.display()))
    }

    fn from_saved(saved: Saved) -> Result<Self> {
        let size = |size: NonZeroU32| size.get() as usize;
        let (width, heads) = (size(saved.hidden_size), size(saved.num_attention_heads));
        let (kv_heads, head_size) =
            (saved.num_key_value_heads.map_or(heads, size), saved.head_dim.map_or(width / heads, size));
        let (activation, epsilon) = (saved.hidden_act.as_deref().unwrap_or("silu"), saved.rms_norm_eps.unwrap_or(1e-6));
        ensure!(matches!(head_size, 64 | 128), "the head size is {head_size}, and only 64 and 128 are supported");
        ensure!(heads % kv_heads == 0, "{heads} attention heads cannot share {kv_heads} key-value heads evenly");
        ensure!(matches!(activation, "silu" | "swish"), "`hidden_act` is {activation}, and only silu is supported");
        ensure!(saved.attention_bias != Some(true), "`attention_bias` is not supported");
        ensure!(saved.mlp_bias != Some(true), "`mlp_bias` is not supported");
        ensure!(
            saved.quantization_config.is_none(),
            "it has a `quantization_config`, and quantized weights are not supported"
        );
        ensure!(saved.is_causal != Some(false), "`is_causal` is false, and only causal attention is supported");
        ensure!(epsilon >= 0.0, "`rms_norm_eps` is negative");

        let context = saved.max_position_embeddings.map_or(2048, size);
        let mut rope = saved.rope_scaling.filter(|it| !it.is_empty()).or(saved.rope_parameters).unwrap_or_default();
        rope.entry("rope_theta").or_insert(saved.rope_theta.into());
        rope.entry("original_max_position_embeddings").or_insert(context.into());
        let end_tokens = match saved.eos_token_id {
            None => Vec::new(),
            Some(Tokens::One(token)) => vec![token],
            Some(Tokens::Several(tokens)) => tokens,
        };
        Ok(Self {
            vocabulary: size(saved.vocab_size),
            width,
            hidden_width: size(saved.intermediate_size),
            layers: size(saved.num_hidden_layers),
            heads,
            kv_heads,
            head_size,
            context,
            epsilon,
            is_tied: saved.tie_word_embeddings.unwrap_or(false),
            frequencies: Rope::deserialize(rope).context("the rope's parameters are wrong")?.frequencies(head_size)?,
            // Some configs have -1 for none.
            end_tokens: end_tokens.into_iter().filter_map(|token| token.try_into().ok()).collect(),
        })
    }

    /// Fails unless the model can add `new_tokens` to `prompt`.
    pub fn check_prompt(&self, prompt: &[u32], new_tokens: usize) -> Result<()> {
        let (len, Self { vocabulary, context, .. }) = (prompt.len(), self);
        ensure!(len > 0, "the prompt is empty");
        ensure!(
            (len - 1).saturating_add(new_tokens) <= *context,
            "the prompt is too long: its {len} tokens and {new_tokens} new ones do not fit the model's context of {context}"
        );
        match prompt.iter().find(|&&token| token as usize >= *vocabulary) {
            Some(token) => bail!("the prompt has token {token}, and the model's vocabulary has only {vocabulary}"),
            None => Ok(()),
        }
    }
}

impl Rope {
    fn frequencies(self, head_size: usize) -> Result<Vec<f32>> {
        ensure!(self.partial_rotary_factor.is_none_or(|part| part == 1.0), "`partial_rotary_factor` is not supported");
        let theta = self.rope_theta.unwrap_or(10_000.0);
        let plain = (0..head_size / 2).map(|pair| theta.powf((2 * pair) as f32 / head_size as f32).recip());
        let frequencies: Vec<_> = match self.rope_type.or(self.r#type).as_deref().unwrap_or("default") {
            "default" => plain.collect(),
            "llama3" => {
                let scaling = Llama3Scaling::deserialize(self.rest).context("the llama3 rope scaling is incomplete")?;
                plain.map(|frequency| scaling.apply(frequency)).collect()
            }
            other => bail!("the rope scaling is {other}, and only llama3 is supported"),
        };
        ensure!(
            frequencies.iter().all(|it| it.is_finite() && *it > 0.0),
            "the rope's theta and factor must be positive"
        );
        Ok(frequencies)
    }
}

impl Llama3Scaling {
    /// Slows the dimensions that turn only a few times in the original context, and leaves the quick ones alone.
    fn apply(&self, frequency: f32) -> f32 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}
