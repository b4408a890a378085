//! transformers' classes of tokenizer.
//!
//! One takes `tokenizer.json` as it is. The others keep its vocabulary, merges and post-processor, and build the rest anew.

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::{Value, json};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};

use crate::keys::Keys;

/// The text that asks Code Llama for infilling.
pub const FILL_TOKEN: &str = "<FILL_ME>";

/// Code Llama's tokens for infilling, in the order that it adds them.
pub const INFILLING_TOKENS: &[(&str, &str)] = &[
    ("prefix_token", "▁<PRE>"),
    ("middle_token", "▁<MID>"),
    ("suffix_token", "▁<SUF>"),
    ("eot_token", "▁<EOT>"),
    ("fill_token", FILL_TOKEN),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    AsSaved,
    Llama,
    CodeLlama,
    Gpt2,
}

impl Class {
    /// The class that `tokenizer_class` picks for the `saved` tokenizer.
    pub fn named(name: Option<&str>, saved: &Value) -> Result<Self> {
        let Some(name) = name else { return Ok(Self::AsSaved) };
        let class = match name.trim_end_matches("Fast") {
            "PreTrainedTokenizer" | "TokenizersBackend" | "PythonBackend" | "BloomTokenizer" => Self::AsSaved,
            // Checkpoints with Llama 3's kind of tokenizer often name Llama 2's class, and transformers allows for that.
            "LlamaTokenizer" if saved.to_string().contains(r#""ByteLevel""#) => Self::AsSaved,
            "LlamaTokenizer" => Self::Llama,
            "CodeLlamaTokenizer" => Self::CodeLlama,
            "GPT2Tokenizer" => Self::Gpt2,
            _ => bail!("`tokenizer_class` is {name}, which is not supported"),
        };
        ensure!(
            class == Self::AsSaved || saved["model"]["merges"].is_array(),
            "`tokenizer_class` is {name}, which is supported only for a BPE model"
        );
        Ok(class)
    }

    /// The special token that it has under `key`, unless the checkpoint says otherwise.
    pub fn default_token(self, key: &str) -> Option<&'static str> {
        match (self, key) {
            (Self::Llama | Self::CodeLlama, "bos_token") => Some("<s>"),
            (Self::Llama | Self::CodeLlama, "eos_token") => Some("</s>"),
            (Self::Llama | Self::CodeLlama, "unk_token") => Some("<unk>"),
            (Self::Gpt2, "bos_token" | "eos_token" | "unk_token") => Some("<|endoftext|>"),
            _ => None,
        }
    }

    /// Replaces the parts of the `saved` tokenizer that the class builds for itself.
    pub fn rebuild(self, saved: &mut Value, keys: &mut Keys, unk_token: Option<&str>) -> Result<()> {
        let adds_space = keys.take("add_prefix_space")?.unwrap_or(self != Self::Gpt2);
        let is_legacy = keys.take("legacy")?.unwrap_or(false);
        let (mut model, pre_tokenizer, decoder) = match self {
            Self::AsSaved => return Ok(()),
            Self::Gpt2 => {
                let bytes = json!({ "type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true });
                (json!({}), bytes.clone(), bytes)
            }
            Self::Llama => (
                json!({ "byte_fallback": true, "fuse_unk": true }),
                metaspace(adds_space, is_legacy),
                sentencepiece_decoder(adds_space),
            ),
            Self::CodeLlama => (
                json!({ "byte_fallback": true, "fuse_unk": true, "unk_token": unk_token }),
                metaspace(adds_space, false),
                sentencepiece_decoder(true),
            ),
        };
        model["type"] = "BPE".into();
        for part in ["vocab", "merges"] {
            model[part] = saved["model"][part].take();
        }
        let post_processor = saved["post_processor"].take();
        *saved = json!({ "pre_tokenizer": pre_tokenizer, "post_processor": post_processor, "decoder": decoder });
        saved["model"] = model;
        Ok(())
    }
}

/// Code Llama starts each prompt with its `bos_token`, whatever post-processor was saved.
pub fn start_prompts_with(tokenizer: &mut tokenizers::Tokenizer, bos_token: Option<&str>) -> Result<()> {
    let start = bos_token.and_then(|text| Some((text, tokenizer.token_to_id(text)?)));
    let (text, id) = start.context("`bos_token` is missing")?;
    let start = SpecialToken::new("bos".into(), vec![id], vec![text.into()]).map_err(Error::from_boxed)?;
    let mut template = TemplateProcessing::builder();
    template.try_single("bos $A").map_err(Error::msg)?.special_tokens(vec![start]);
    tokenizer.with_post_processor(Some(template.build()?));
    Ok(())
}

/// The legacy behaviour puts a space after each added token, as well as at the start.
fn metaspace(adds_space: bool, is_legacy: bool) -> Value {
    let scheme = match (adds_space, is_legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false })
}

fn sentencepiece_decoder(strips_space: bool) -> Value {
    json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": u8::from(strips_space), "stop": 0 },
    ] })
}
