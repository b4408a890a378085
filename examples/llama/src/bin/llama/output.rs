//! What is printed: text as it comes, or JSON at the end.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use llama::generate::Continuation;
use serde::Serialize;
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

/// How many of the first logits the JSON has.
const TOP_LOGITS: usize = 5;

/// A model's tokenizer.
pub struct Vocabulary(Tokenizer);

impl Vocabulary {
    /// `None` if the folder has none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let file = folder.join("tokenizer.json");
        let read = || {
            let mut tokenizer = Tokenizer::from_file(&file)?;
            // A prompt is never cut or padded, whatever the model was trained with.
            tokenizer.with_padding(None).with_truncation(None)?;
            tokenizers::Result::Ok(Self(tokenizer))
        };
        let outcome = file.exists().then(read).transpose().map_err(|error| anyhow!(error));
        outcome.with_context(|| format!("cannot use {}", file.display()))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode(text, true).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }
}

/// Gives the text that each token adds.
type Speller<'a> = Box<dyn FnMut(u32) -> Result<String> + 'a>;

fn speller(vocabulary: Option<&Vocabulary>) -> Speller<'_> {
    let Some(Vocabulary(tokenizer)) = vocabulary else { return Box::new(|token| Ok(format!("{token} "))) };
    let mut stream = tokenizer.decode_stream(true);
    Box::new(move |token| Ok(stream.step(token).map_err(|error| anyhow!(error))?.unwrap_or_default()))
}

/// Prints each prompt and its tokens as they come. A sequence is held back until the one before it is complete.
pub struct Printer<'a> {
    vocabulary: Option<&'a Vocabulary>,
    prompts: &'a [Vec<u32>],
    sequence: usize,
    printed: usize,
    spell: Speller<'a>,
}

impl<'a> Printer<'a> {
    pub fn new(vocabulary: Option<&'a Vocabulary>, prompts: &'a [Vec<u32>]) -> Self {
        Self { vocabulary, prompts, sequence: 0, printed: 0, spell: speller(vocabulary) }
    }

    pub fn show(&mut self, continuations: &[Continuation]) -> Result<()> {
        let mut out = io::stdout().lock();
        while let Some(continuation) = continuations.get(self.sequence) {
            for &token in self.prompts[self.sequence].iter().chain(&continuation.tokens).skip(self.printed) {
                write!(out, "{}", (self.spell)(token)?)?;
                self.printed += 1;
            }
            if !continuation.is_complete {
                break;
            }
            writeln!(out)?;
            (self.sequence, self.printed, self.spell) = (self.sequence + 1, 0, speller(self.vocabulary));
        }
        Ok(out.flush()?)
    }
}

#[derive(Serialize)]
struct Report<'a> {
    prompt_ids: &'a [u32],
    token_ids: &'a [u32],
    text: Option<String>,
    first_top_logits: Map<String, Value>,
    first_token_ms: f64,
    ms_per_token: Option<f64>,
}

/// Prints one line.
pub fn print_json(vocabulary: Option<&Vocabulary>, prompt: &[u32], continuation: &Continuation) -> Result<()> {
    let mut logits = Vec::from_iter(continuation.first_logits.iter().copied().enumerate());
    logits.sort_by(|a, b| b.1.total_cmp(&a.1));
    let text = vocabulary.map(|Vocabulary(tokenizer)| tokenizer.decode(&continuation.tokens, true));
    let millis = |time: Duration| time.as_secs_f64() * 1e3;
    let report = Report {
        prompt_ids: prompt,
        token_ids: &continuation.tokens,
        text: text.transpose().map_err(|error| anyhow!(error))?,
        first_top_logits: logits
            .iter()
            .take(TOP_LOGITS)
            .map(|&(token, logit)| (token.to_string(), logit.into()))
            .collect(),
        first_token_ms: millis(continuation.first_token_time),
        ms_per_token: continuation.token_time().map(millis),
    };
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?)
}
