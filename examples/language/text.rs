//! A text as tokens, one to a character, cut into windows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::common::{Digest, OPTICKS, Part, digest, harmless, read_text, say};
use super::net::CONTEXT;

/// Rarer characters than this many all become U+FFFD.
const MAX_ALPHABET: usize = 8192;
/// The end of the text is held out: a tenth of it, up to this many windows.
const MAX_TEST_WINDOWS: usize = 256;
const LEAST_CHARACTERS: usize = 10 * CONTEXT + 1;

pub struct Text {
    pub alphabet: Vec<char>,
    tokens: Vec<u16>,
}

impl Text {
    pub fn built_in() -> Result<Self> {
        Self::new(OPTICKS)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let text = read_text(path).and_then(|text| Self::new(&text));
        text.with_context(|| format!("cannot train on {}", path.display()))
    }

    pub fn digest(&self) -> Digest {
        let tokens: Vec<_> = self.tokens.iter().flat_map(|it| it.to_le_bytes()).collect();
        digest(
            "--data",
            &[String::from_iter(&self.alphabet).as_bytes(), &tokens],
        )
    }

    fn new(text: &str) -> Result<Self> {
        let mut counts = HashMap::<char, usize>::new();
        text.chars()
            .for_each(|it| *counts.entry(it).or_default() += 1);
        let characters: usize = counts.values().sum();
        ensure!(
            characters >= LEAST_CHARACTERS,
            "it is too short: it has {characters} characters, and needs {LEAST_CHARACTERS}"
        );

        let mut alphabet: Vec<_> = counts.keys().copied().collect();
        if alphabet.len() > MAX_ALPHABET {
            counts.insert(char::REPLACEMENT_CHARACTER, usize::MAX);
            alphabet = counts.keys().copied().collect();
            alphabet.sort_by_key(|it| (Reverse(counts[it]), *it));
            alphabet.truncate(MAX_ALPHABET);
            say(format_args!(
                "note: only the {MAX_ALPHABET} most common characters are told apart"
            ));
        }
        alphabet.sort_unstable();
        let find = |it: char| alphabet.binary_search(&it);
        let token = |it| {
            find(it)
                .or_else(|_| find(char::REPLACEMENT_CHARACTER))
                .unwrap_or(0) as u16
        };
        let tokens = text.chars().map(token).collect();
        Ok(Self { alphabet, tokens })
    }

    pub fn characters(&self) -> usize {
        self.tokens.len()
    }

    pub fn windows(&self, part: Part) -> usize {
        let all = (self.tokens.len() - 1) / CONTEXT;
        let test = (all / 10).min(MAX_TEST_WINDOWS);
        match part {
            Part::Train => all - test,
            Part::Test => test,
        }
    }

    /// `CONTEXT` tokens and the one after them.
    pub fn window(&self, part: Part, at: usize) -> &[u16] {
        let first = match part {
            Part::Train => 0,
            Part::Test => self.windows(Part::Train),
        };
        &self.tokens[(first + at) * CONTEXT..][..=CONTEXT]
    }

    pub fn spell(&self, tokens: &[u16]) -> String {
        harmless(tokens.iter().map(|it| self.alphabet[usize::from(*it)]))
    }
}
