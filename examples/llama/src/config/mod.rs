//! A checkpoint's `config.json` and `generation_config.json`, as transformers reads them.
//!
//! Each key that would change transformers' tokens is honoured, or refused by name.

mod generation;
mod rope;
mod window;

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub use self::generation::{Cutoffs, Generation};
use self::window::Window;
use crate::keys::{Keys, Unsupported, read_json, read_optional_json};

/// The file that describes the model.
pub const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The other files that [`Config::read`] looks for.
pub const OPTIONAL_FILES: [&str; 2] = [GENERATION_CONFIG, ADAPTER_CONFIG];

const UNSUPPORTED: &[Unsupported] = &[
    // Other models.
    ("hidden_act", &[r#""silu""#, r#""swish""#]),
    ("attention_bias", &["false"]),
    ("mlp_bias", &["false"]),
    ("partial_rotary_factor", &["1"]),
    ("is_causal", &["true"]),
    ("is_encoder_decoder", &["false"]),
    ("kv_sharing_modes", &[]),
    ("quantization_config", &[]),
    ("fusion_config", &["{}"]),
    // Any other name is a kernel from the Hub.
    (
        "attn_implementation",
        &[r#""eager""#, r#""sdpa""#, r#""flex_attention""#, r#""flash_attention_2""#, r#""flash_attention_3""#],
    ),
    // These send transformers to other keys, or to other files.
    ("per_layer_config", &["{}"]),
    ("attribute_map", &["{}"]),
    ("text_config", &[]),
    ("text_encoder", &[]),
    ("decoder", &[]),
    ("generator", &[]),
    ("configuration_files", &[]),
    ("transformers_weights", &[]),
];

#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // These name the model or its code. The weights are checked themselves, and no checkpoint's own code is run.
    "architectures", "auto_map", "name_or_path", "_name_or_path", "model_name",
    // The tokenizer reads this.
    "tokenizer_class",
    // Every weight becomes bf16.
    "dtype", "torch_dtype",
    // Training, images, and other heads than the language model's.
    "attention_dropout", "gradient_checkpointing", "initializer_range", "id2label", "label2id", "num_labels",
    "problem_type", "sep_token_id", "vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy",
    // How transformers runs, and what it returns.
    "_attn_implementation", "_attn_implementation_autoset", "chunk_size_feed_forward", "distributed_config",
    "experts_implementation", "pretraining_tp", "return_dict", "tie_last_hidden_states",
    // These matter only to types of layer that are refused.
    "mlp_layer_types", "mtp_layer_types",
    // Other programs leave these in common checkpoints, and transformers does not read them.
    "is_llama_config", "rope_interleaved", "transformers.js_config", "unsloth_fixed", "unsloth_version",
];

/// The shape of a model, and how it is to be run.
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
    /// What its norms add to the mean square.
    pub epsilon: f32,
    /// Whether the embedding serves as the output weights.
    pub is_tied: bool,
    /// For each pair of a head's dimensions, the radians that it turns from one position to the next.
    pub frequencies: Vec<f32>,
    /// How its tokens are picked.
    pub generation: Generation,
    window: Option<Window>,
}

impl Config {
    /// Reads a checkpoint's configs, and refuses a model that would not give transformers' tokens.
    pub fn read(folder: &Path) -> Result<Self> {
        let [file, generation_file, adapter] = [CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG].map(|it| folder.join(it));
        let cannot_use = |file: &Path| format!("cannot use {}", file.display());
        if adapter.exists() {
            bail!("{}: adapters are not supported, so merge it into the weights", cannot_use(&adapter));
        }

        let mut keys: Keys = read_json(&file)?;
        let kind = keys.take::<Value>("model_type")?.unwrap_or_default();
        ensure!(kind == "llama", "the `model_type` in {} is {kind}, and only \"llama\" is supported", file.display());

        // Old checkpoints have the generation's keys in the model's config. None of those counts beside a file of their own.
        let mut old_keys = keys.split_off(Generation::keys());
        let generation = match read_optional_json(&generation_file)? {
            Some(keys) => take_all(keys, |keys, _| Generation::take(keys)).context(cannot_use(&generation_file))?,
            None => Generation::take(&mut old_keys).context(cannot_use(&file))?,
        };
        take_all(keys, |keys, saved_by| Self::take(keys, saved_by, generation)).context(cannot_use(&file))
    }

    /// What is left out has transformers' default.
    fn take(keys: &mut Keys, saved_by: Option<&str>, generation: Generation) -> Result<Self> {
        keys.refuse(UNSUPPORTED)?;
        keys.ignore(HARMLESS);

        let size = |size: NonZeroU32| size.get() as usize;
        let (width, heads) = (size(keys.require("hidden_size")?), size(keys.require("num_attention_heads")?));
        let kv_heads = keys.take("num_key_value_heads")?.map_or(heads, size);
        let head_size = keys.take("head_dim")?.map_or(width / heads, size);
        let context = keys.take("max_position_embeddings")?.map_or(2048, size);
        let epsilon = keys.take("rms_norm_eps")?.unwrap_or(1e-6);
        ensure!(
            matches!(head_size, 64 | 128),
            "the head size is {head_size}, and only a `head_dim` of 64 or 128 is supported"
        );
        ensure!(heads % kv_heads == 0, "{heads} attention heads cannot share {kv_heads} `num_key_value_heads` evenly");
        ensure!(epsilon >= 0.0, "`rms_norm_eps` is negative");
        Ok(Self {
            vocabulary: size(keys.require("vocab_size")?),
            width,
            hidden_width: size(keys.require("intermediate_size")?),
            layers: size(keys.require("num_hidden_layers")?),
            heads,
            kv_heads,
            head_size,
            context,
            epsilon,
            is_tied: keys.take("tie_word_embeddings")?.unwrap_or(false),
            frequencies: rope::frequencies(keys, head_size, context, saved_by)?,
            generation,
            window: Window::take(keys)?,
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
        self.window.map_or(Ok(()), |window| window.check(self.generation.cache, len, new_tokens))?;
        match prompt.iter().find(|&&token| token as usize >= *vocabulary) {
            Some(token) => bail!("the prompt has token {token}, and the model's vocabulary has only {vocabulary}"),
            None => Ok(()),
        }
    }
}

/// Has `take` account for a file's keys. It is told which version of transformers saved them.
fn take_all<T>(mut keys: Keys, take: impl FnOnce(&mut Keys, Option<&str>) -> Result<T>) -> Result<T> {
    let saved_by = keys.take::<String>("transformers_version")?;
    let taken = take(&mut keys, saved_by.as_deref())?;
    keys.finish(saved_by.as_deref()).map(|()| taken)
}
