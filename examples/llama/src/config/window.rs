//! Sliding windows, which are refused once they would hide a token.
//!
//! A Llama's attention has no window in transformers, but the cache that `generate` builds from its config has one. So there,
//! a prompt attends to all of itself, and each later step to the last tokens alone.

use anyhow::{Result, bail, ensure};

use super::generation::CacheKind;
use crate::keys::Keys;

/// The most tokens that transformers keeps in some layer's cache.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    key: &'static str,
    len: usize,
}

impl Window {
    /// The narrowest, if a model's `config` has any.
    pub(super) fn take(config: &mut Keys) -> Result<Option<Self>> {
        let mut window = |key| anyhow::Ok(config.take(key)?.map(|len| Self { key, len }));
        let (sliding, chunked) = (window("sliding_window")?, window("attention_chunk_size")?);
        let Some(layer_types) = config.take::<Vec<String>>("layer_types")? else { return Ok(sliding.or(chunked)) };
        let mut windows = Vec::new();
        for layer_type in layer_types {
            match layer_type.as_str() {
                "full_attention" | "attention" => {}
                "sliding_attention" => windows.extend(sliding),
                "chunked_attention" => windows.extend(chunked),
                other => bail!("`layer_types` has {other}, which is not supported"),
            }
        }
        Ok(windows.into_iter().min_by_key(|window| window.len))
    }

    /// Fails if transformers would drop a token while it adds `new_tokens` to a prompt.
    pub(super) fn check(self, cache: CacheKind, prompt_len: usize, new_tokens: usize) -> Result<()> {
        let (Self { key, len }, attended) = (self, prompt_len + new_tokens - 1);
        let applies = match cache {
            CacheKind::None => false,
            CacheKind::ForSteps => new_tokens > 1,
            CacheKind::ForPromptsToo => true,
        };
        ensure!(
            !applies || attended <= len,
            "`{key}` is {len}, and attention over a window is not supported: the prompt's {prompt_len} tokens and \
             {new_tokens} new ones do not fit in it"
        );
        Ok(())
    }
}
