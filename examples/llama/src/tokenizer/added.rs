//! The tokens that are matched whole, before the rest of a text is split.
//!
//! A checkpoint lists them with ids, and also names some as special. transformers adds the listed ones in the order of their
//! ids, and then any special ones that were not listed. One that the vocabulary lacks gets the next free id, whatever was saved.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::class::{Class, INFILLING_TOKENS};
use crate::keys::{Keys, read_optional_json};

/// The older files that have such tokens.
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";

/// The names of special tokens that every class has, in the order that they are added.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The new and the old key for special tokens that have no name.
const EXTRA: &str = "extra_special_tokens";
const ADDITIONAL: &str = "additional_special_tokens";
/// The key for special tokens that have names of the model's own.
const MODEL_SPECIFIC: &str = "model_specific_special_tokens";

pub struct AddedTokens {
    listed: BTreeMap<u32, Token>,
    /// The special tokens with the class's names, in order.
    named: Vec<(&'static str, Token)>,
    /// Those with names of the model's own.
    custom: BTreeMap<String, Token>,
    /// Those with no name.
    extra: Vec<Token>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Token {
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    /// By default, unless it is special.
    normalized: Option<bool>,
    special: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token is neither a string nor an object")]
enum Saved {
    Text(String),
    Object(Token),
}

impl From<Saved> for Token {
    fn from(saved: Saved) -> Self {
        match saved {
            Saved::Text(content) => Self { content, special: true, ..Self::default() },
            Saved::Object(token) => token,
        }
    }
}

impl AddedTokens {
    /// Takes them from the `keys` of `tokenizer_config.json`. If that does not list them, they come from the older files, and
    /// the keys of `special_tokens_map.json` join `keys`.
    pub fn take(keys: &mut Keys, folder: &Path, class: Class, saved: &Value) -> Result<Self> {
        let is_empty = |value: &Value| [Value::Null, json!([]), json!({})].contains(value);
        if keys.0.get(EXTRA).is_none_or(is_empty)
            && let Some(additional) = keys.0.remove(ADDITIONAL)
        {
            keys.0.insert(EXTRA.into(), additional);
        }
        // transformers takes the strings before it reads the older files, and the objects after, if they have a `__type`.
        let first_custom = take_custom(keys, Value::is_string)?;
        keys.0.retain(|key, value| !(is_custom_name(key) && value.is_object() && value["__type"].is_null()));
        let listed = match keys.take("added_tokens_decoder")? {
            Some(listed) => listed,
            None => {
                merge_special_tokens_map(keys, folder)?;
                list_from_older_files(keys, folder, saved)?
            }
        };
        let mut custom = take_custom(keys, |value| value.is_string() || value.is_object())?;
        custom.extend(first_custom);

        let mut named = Vec::new();
        for name in STANDARD_NAMES {
            let padding = saved["padding"][name].as_str().filter(|_| class != Class::Gpt2);
            let token = match keys.0.contains_key(name) {
                true => keys.take(name)?,
                false => class.default_token(name).or(padding).map(|text| Saved::Text(text.into())),
            };
            named.extend(token.map(|token| (name, Token::from(token))));
        }
        for &(name, text) in if class == Class::CodeLlama { INFILLING_TOKENS } else { &[] } {
            let token = custom.remove(name).unwrap_or_else(|| Saved::Text(text.into()).into());
            ensure!(token.content == text, "`{name}` is {}, and only {text} is supported", token.content);
            // Only a null can be left under the name, and it turns the token off.
            named.extend(keys.0.remove(name).is_none().then_some((name, token)));
        }

        let extra_key = if keys.0.contains_key(EXTRA) { EXTRA } else { ADDITIONAL };
        let extra = keys.take::<Vec<Saved>>(extra_key)?.into_iter().flatten().map(Token::from).collect();
        keys.ignore(&[ADDITIONAL]);
        Ok(Self { listed, named, custom, extra })
    }

    /// The text of the special token that the class knows as `name`.
    pub fn named(&self, name: &str) -> Option<&str> {
        self.named.iter().find(|it| it.0 == name).map(|(_, token)| token.content.as_str())
    }

    pub fn add_to(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        let (present, mut tokens) = (tokenizer.get_added_tokens_decoder(), Vec::from_iter(self.listed.values()));
        let known = present.values().map(|token| &token.content).chain(tokens.iter().map(|token| &token.content));
        let known = HashSet::<_>::from_iter(known);

        let is_new = |token: &Token| !known.contains(&token.content) && tokenizer.token_to_id(&token.content).is_none();
        let new_names = Vec::from_iter(self.custom.iter().filter(|it| is_new(it.1)).map(|it| format!("`{}`", it.0)));
        ensure!(
            new_names.len() <= 1,
            "the ids of {} would depend on the order of the keys, so list them in `added_tokens_decoder`",
            new_names.join(" and ")
        );

        let with_names = Vec::from_iter(self.named.iter().map(|(_, token)| token).chain(self.custom.values()));
        for token in with_names.iter().copied().chain(&self.extra) {
            if !known.contains(&token.content) && !tokens.contains(&token) {
                tokens.push(token);
            }
        }
        let has_name = |token: &Token| with_names.iter().any(|it| it.content == token.content);
        let tokens = tokens.into_iter().map(|token| token.build(has_name(token)));
        tokenizer.add_tokens(tokens).map(drop).map_err(Error::from_boxed)
    }
}

impl Token {
    /// A name makes a token special.
    fn build(&self, has_name: bool) -> AddedToken {
        let (&Self { single_word, lstrip, rstrip, .. }, special) = (self, self.special || has_name);
        let (content, normalized) = (self.content.clone(), self.normalized.unwrap_or(!special));
        AddedToken { content, single_word, lstrip, rstrip, normalized, special }
    }
}

fn is_custom_name(key: &str) -> bool {
    key.ends_with("_token") && !STANDARD_NAMES.contains(&key)
}

/// Takes the special tokens that have names of the model's own, such as `image_token`.
fn take_custom(keys: &mut Keys, is_token: fn(&Value) -> bool) -> Result<BTreeMap<String, Token>> {
    let names = keys.0.iter().filter(|(key, value)| is_custom_name(key) && is_token(value));
    let mut custom = BTreeMap::<String, Saved>::new();
    for key in Vec::from_iter(names.map(|(key, _)| key.clone())) {
        custom.insert(key.clone(), keys.require(&key)?);
    }
    if keys.0.get(EXTRA).is_some_and(Value::is_object) {
        custom.append(&mut keys.require(EXTRA)?);
    }
    // transformers saves them a second time here, and reads that only if it has found no others.
    let copy = keys.take(MODEL_SPECIFIC)?.unwrap_or_default();
    Ok(if custom.is_empty() { copy } else { custom }.into_iter().map(|(name, token)| (name, token.into())).collect())
}

/// Its keys replace those of `tokenizer_config.json`, but for the list of extra tokens, which it lengthens.
fn merge_special_tokens_map(keys: &mut Keys, folder: &Path) -> Result<()> {
    let make_special = |token: &mut Value| {
        if token["content"].is_string() {
            token["special"] = true.into();
        }
    };
    for (key, mut value) in read_optional_json::<Keys>(&folder.join(SPECIAL_TOKENS_MAP))?.unwrap_or_default().0 {
        if let (EXTRA, Some(tokens)) = (key.as_str(), value.as_array_mut()) {
            tokens.iter_mut().for_each(make_special);
            tokens.splice(..0, keys.take::<Vec<Value>>(EXTRA)?.unwrap_or_default());
        }
        make_special(&mut value);
        keys.0.insert(key, value);
    }
    Ok(())
}

/// The tokens of `added_tokens.json`, and over them, those of the `saved` tokenizer.
fn list_from_older_files(keys: &Keys, folder: &Path, saved: &Value) -> Result<BTreeMap<u32, Token>> {
    #[derive(Deserialize)]
    struct WithId {
        id: u32,
        #[serde(flatten)]
        token: Token,
    }

    // transformers has yet to look inside the objects that have a `__type`, so those do not count.
    let extra = keys.0.get(EXTRA).and_then(Value::as_array).into_iter().flatten();
    let special = STANDARD_NAMES.iter().filter_map(|&name| keys.0.get(name)).chain(extra);
    let special = special.filter(|it| it["__type"].is_null()).filter_map(|it| it.as_str().or(it["content"].as_str()));
    let special = Vec::from_iter(special);

    let mut listed = BTreeMap::new();
    for (content, id) in read_optional_json::<BTreeMap<String, u32>>(&folder.join(ADDED_TOKENS))?.unwrap_or_default() {
        let special = special.contains(&content.as_str());
        listed.insert(id, Token { content, special, normalized: Some(!special), ..Token::default() });
    }
    let in_saved = Option::<Vec<WithId>>::deserialize(&saved["added_tokens"]);
    let in_saved = in_saved.context("`added_tokens` is wrong in tokenizer.json")?;
    listed.extend(in_saved.into_iter().flatten().map(|it| (it.id, it.token)));
    Ok(listed)
}
