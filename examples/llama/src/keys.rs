//! A checkpoint's files of JSON, read so that no key is overlooked.
//!
//! Each key that transformers reads is one of three kinds. It is honoured, with [`Keys::take`]. Or it cannot change the
//! tokens, and is dropped with [`Keys::ignore`]. Or [`Keys::refuse`] accepts it only at a value where it does nothing.
//! [`Keys::finish`] deals with the rest.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The version of transformers whose keys are accounted for. `tests/record` lists those of another.
const KNOWN_VERSION: [u32; 2] = [5, 27];

/// A key that is not implemented, and the values at which it does nothing, as JSON. Null is always one.
pub type Unsupported = (&'static str, &'static [&'static str]);

/// Reads a file of JSON.
pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(|| format!("cannot use {}", file.display()))
}

/// `None` if there is no such file.
pub fn read_optional_json<T: DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    file.exists().then(|| read_json(file)).transpose()
}

/// The keys of an object that have not been accounted for yet.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Keys(pub Map<String, Value>);

impl Keys {
    /// `None` if the key is absent or null.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0.remove(key).unwrap_or_default()).with_context(|| format!("`{key}` is wrong"))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.with_context(|| format!("`{key}` is missing"))
    }

    /// Moves those of `keys` that are here into an object of their own.
    pub fn split_off<'a>(&mut self, keys: impl IntoIterator<Item = &'a str>) -> Self {
        Self(keys.into_iter().filter_map(|key| self.0.remove_entry(key)).collect())
    }

    pub fn ignore(&mut self, keys: &[&str]) {
        self.split_off(keys.iter().copied());
    }

    /// Takes all of `keys`, and describes each that has an effect.
    pub fn take_in_effect(&mut self, keys: &[Unsupported]) -> Vec<String> {
        let in_effect = |&(key, neutral): &Unsupported| {
            let value = self.0.remove(key).filter(|value| !value.is_null())?;
            let mut neutral = neutral.iter().map(|json| json.parse::<Value>().expect("the tables hold JSON"));
            let is_neutral = neutral.any(|it| it == value || it.is_number() && it.as_f64() == value.as_f64());
            (!is_neutral).then(|| format!("`{key}` is {value}"))
        };
        keys.iter().filter_map(in_effect).collect()
    }

    /// Fails if any of `keys` has an effect.
    pub fn refuse(&mut self, keys: &[Unsupported]) -> Result<()> {
        match &self.take_in_effect(keys)[..] {
            [] => Ok(()),
            found => bail!("{}, which is not supported", found.join(" and ")),
        }
    }

    /// What is left means nothing to the known version of transformers, which ignores it. But if a later version saved the
    /// checkpoint, then it may be a setting of that version's.
    pub fn finish(self, saved_by: Option<&str>) -> Result<()> {
        let saved_by = saved_by.unwrap_or_default();
        let version = Vec::from_iter(saved_by.split('.').take(2).map_while(|part| part.parse::<u32>().ok()));
        let [major, minor] = KNOWN_VERSION;
        match self.0.iter().find(|(_, value)| !value.is_null()) {
            Some((key, _)) if version[..] > KNOWN_VERSION[..] => bail!(
                "`{key}` is not a key of transformers {major}.{minor}, but it may change the tokens in {saved_by}, which \
                 saved this model. Remove it if it does not"
            ),
            _ => Ok(()),
        }
    }
}
