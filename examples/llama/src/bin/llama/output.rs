//! What is printed: text as it comes, or JSON at the end.

use std::io::{self, Write};
use std::mem;
use std::time::Duration;

use anyhow::Result;
use llama::generate::Continuation;
use llama::tokenizer::{TextStream, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value};

/// How many of the first logits the JSON has.
const TOP_LOGITS: usize = 5;

/// Prints each prompt and its tokens as they come. A sequence is held back until the one before it is complete.
pub struct Printer<'a> {
    tokenizer: Option<&'a Tokenizer>,
    prompts: &'a [Vec<u32>],
    sequence: usize,
    /// How many of that sequence's tokens it has had.
    printed: usize,
    /// With no tokenizer, the ids are printed.
    text: Option<TextStream<'a>>,
}

impl<'a> Printer<'a> {
    pub fn new(tokenizer: Option<&'a Tokenizer>, prompts: &'a [Vec<u32>]) -> Self {
        Self { tokenizer, prompts, sequence: 0, printed: 0, text: tokenizer.map(TextStream::new) }
    }

    pub fn show(&mut self, continuations: &[Continuation]) -> Result<()> {
        let mut out = io::stdout().lock();
        while let Some(continuation) = continuations.get(self.sequence) {
            for &token in self.prompts[self.sequence].iter().chain(&continuation.tokens).skip(self.printed) {
                match &mut self.text {
                    Some(text) => write!(out, "{}", text.push(token)?)?,
                    None => write!(out, "{token} ")?,
                }
                self.printed += 1;
            }
            if !continuation.is_complete {
                break;
            }
            let text = mem::replace(&mut self.text, self.tokenizer.map(TextStream::new));
            writeln!(out, "{}", text.map(TextStream::finish).transpose()?.unwrap_or_default())?;
            (self.sequence, self.printed) = (self.sequence + 1, 0);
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
pub fn print_json(tokenizer: Option<&Tokenizer>, prompt: &[u32], continuation: &Continuation) -> Result<()> {
    let mut logits = Vec::from_iter(continuation.first_logits.iter().copied().enumerate());
    logits.sort_by(|a, b| b.1.total_cmp(&a.1));
    logits.truncate(TOP_LOGITS);
    let millis = |time: Duration| time.as_secs_f64() * 1e3;
    let report = Report {
        prompt_ids: prompt,
        token_ids: &continuation.tokens,
        text: tokenizer.map(|tokenizer| tokenizer.decode(&continuation.tokens)).transpose()?,
        first_top_logits: logits.into_iter().map(|(token, logit)| (token.to_string(), logit.into())).collect(),
        first_token_ms: millis(continuation.first_token_time),
        ms_per_token: continuation.token_time().map(millis),
    };
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?)
}
