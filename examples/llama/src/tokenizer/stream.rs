//! Text from tokens as they come.

use std::char::REPLACEMENT_CHARACTER;

use anyhow::Result;

use super::Tokenizer;

/// Gives text in pieces, which add up to what [`Tokenizer::decode`] gives for all of the tokens.
///
/// So it holds back whatever a later token could change: a character that lacks bytes, and a run of byte tokens such as
/// `<0x0A>`, where one stray byte turns every other into `�` too.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// Those of the last piece, and then those that are held back. A token's text depends on whether it is the first.
    tokens: Vec<u32>,
    /// How many of them are the last piece's.
    given: usize,
}

impl<'a> TextStream<'a> {
    /// For one sequence.
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, tokens: Vec::new(), given: 0 }
    }

    /// The text that no token after `token` can change, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let inner = &self.tokenizer.inner;
        // A token that decoding skips does not end a run of bytes.
        let name = inner.id_to_token(token).filter(|name| !inner.get_added_vocabulary().is_special_token(name));
        let Some(name) = name else { return Ok(String::new()) };
        self.tokens.push(token);
        if name.len() == 6 && name.starts_with("<0x") && name.ends_with('>') {
            return Ok(String::new());
        }

        let piece = self.held_back()?;
        if piece.ends_with(REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.given);
        self.given = self.tokens.len();
        Ok(piece)
    }

    /// The rest of the text, once there are no more tokens.
    pub fn finish(self) -> Result<String> {
        self.held_back()
    }

    fn held_back(&self) -> Result<String> {
        let (given, all) = (self.tokenizer.decode(&self.tokens[..self.given])?, self.tokenizer.decode(&self.tokens)?);
        Ok(all.chars().skip(given.chars().count()).collect())
    }
}
