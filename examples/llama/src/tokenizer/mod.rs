//! A checkpoint's tokenizer, as transformers' `AutoTokenizer` loads it.
//!
//! `tokenizer.json` is only the start of that. The class that `tokenizer_config.json` names may replace all of it but the
//! vocabulary, and three files can add tokens.

mod added;
mod class;
mod stream;

use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use serde_json::Value;
use tokenizers::ModelWrapper;

use self::added::{ADDED_TOKENS, AddedTokens, SPECIAL_TOKENS_MAP};
use self::class::{Class, FILL_TOKEN};
pub use self::stream::TextStream;
use crate::config::CONFIG;
use crate::keys::{Keys, Unsupported, read_json, read_optional_json};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// The files that [`Tokenizer::read`] looks for, beside the model's config.
pub const OPTIONAL_FILES: [&str; 4] = [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS];

/// transformers drops these from `tokenizer_config.json`, and leaves them to the post-processor in `tokenizer.json`.
const DROPPED: &[&str] = &["add_bos_token", "add_eos_token"];

const UNSUPPORTED: &[Unsupported] = &[
    // It does not drop them from `special_tokens_map.json`, where even false has an effect.
    ("add_bos_token", &[]),
    ("add_eos_token", &[]),
    // Other code, files or parts.
    ("auto_map", &["{}"]),
    ("fast_tokenizer_files", &["[]"]),
    ("gguf_file", &[]),
    ("init_inputs", &["[]"]),
    ("post_processor", &[]),
    ("tokenizer_object", &[]),
    ("tokenizer_padding", &[]),
    ("fix_mistral_regex", &["false"]),
    ("sanitize_control_tokens", &["false"]),
];

#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // A prompt is never cut or padded.
    "max_len", "max_length", "model_max_length", "model_input_names", "pad_to_multiple_of", "pad_token_type_id",
    "padding_side", "stride", "tokenizer_truncation", "truncation_side", "truncation_strategy",
    // Nor is it a chat.
    "chat_control_tokens", "chat_template", "response_schema", "response_template", "use_default_system_prompt",
    // `tokenizer.json` takes the place of these.
    "errors", "merges", "merges_file", "sp_model_kwargs", "spaces_between_special_tokens", "tokenizer",
    "tokenizer_file", "unk_id", "vocab", "vocab_file", "vocab_size",
    // Notes on how it was loaded.
    "backend", "files_loaded", "from_slow", "is_local", "local_files_only", "name_or_path", "processor_class",
    "verbose",
];

/// Turns text into tokens, and back.
#[derive(Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Whether transformers would rearrange a prompt that has [`FILL_TOKEN`], as it does for Code Llama.
    infills: bool,
}

impl Tokenizer {
    /// `None` if the folder has no `tokenizer.json`. It refuses one that would not give transformers' tokens.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let Some(saved) = read_optional_json::<Keys>(&folder.join(TOKENIZER))? else { return Ok(None) };
        let tokenizer = Self::load(folder, saved.0.into());
        tokenizer.map(Some).with_context(|| format!("cannot use the tokenizer in {}", folder.display()))
    }

    fn load(folder: &Path, mut saved: Value) -> Result<Self> {
        let mut config: Keys = read_json(&folder.join(CONFIG))?;
        let mut keys: Keys = read_optional_json(&folder.join(TOKENIZER_CONFIG))?.unwrap_or_default();
        let name = keys.take::<String>("tokenizer_class")?.or(config.take("tokenizer_class")?);
        let class = Class::named(name.as_deref(), &saved)?;
        keys.ignore(DROPPED);

        let added = AddedTokens::take(&mut keys, folder, class, &saved)?;
        keys.refuse(UNSUPPORTED)?;
        keys.ignore(HARMLESS);
        class.rebuild(&mut saved, &mut keys, added.named("unk_token"))?;

        let parsed = saved.to_string().parse::<tokenizers::Tokenizer>();
        let mut inner = parsed.map_err(Error::from_boxed).with_context(|| format!("{TOKENIZER} is wrong"))?;
        inner.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        inner.set_encode_special_tokens(keys.take("split_special_tokens")?.unwrap_or(false));
        added.add_to(&mut inner)?;
        if class == Class::CodeLlama {
            class::start_prompts_with(&mut inner, added.named("bos_token"))?;
        }

        let cleans_up = keys.take("clean_up_tokenization_spaces")?.unwrap_or(false);
        let even_bpe = keys.take("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")?;
        ensure!(
            !cleans_up || matches!(inner.get_model(), ModelWrapper::BPE(_)) && even_bpe != Some(true),
            "`clean_up_tokenization_spaces` is true, which is not supported where transformers applies it"
        );
        keys.finish(config.take::<String>("transformers_version")?.as_deref())?;
        Ok(Self { inner, infills: added.named("fill_token").is_some() })
    }

    /// A prompt's tokens, with any that the tokenizer puts around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        ensure!(
            !(self.infills && text.contains(FILL_TOKEN)),
            "the prompt has the tokenizer's `fill_token`, and infilling is not supported"
        );
        Ok(self.inner.encode(text, true).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(Error::from_boxed)
    }
}
