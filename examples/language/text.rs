//! A text as tokens, one to a character, cut into windows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::common::{Part, say};
use super::net::CONTEXT;

const MAX_BYTES: u64 = 1 << 30;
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
    /// The start of Isaac Newton's *Opticks* (fourth edition, 1730), which is in the public domain.
    /// Suzanne Lybarger, steve harris, Josephine Paolucci and the Distributed Proofreaders transcribed it.
    pub fn built_in() -> Result<Self> {
        Self::new(include_str!("opticks.txt"))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let text = read(path).and_then(|text| Self::new(&text));
        text.with_context(|| format!("cannot train on {}", path.display()))
    }

    fn new(text: &str) -> Result<Self> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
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

    /// Control characters are spelled out, so that a text cannot drive the terminal.
    pub fn spell(&self, tokens: &[u16]) -> String {
        let spell = |token: &u16| match self.alphabet[usize::from(*token)] {
            it if it.is_control() && !"\n\t".contains(it) => it.escape_default().to_string(),
            it => it.to_string(),
        };
        tokens.iter().map(spell).collect()
    }
}

/// UTF-8, or whatever a byte order mark says.
fn read(path: &Path) -> Result<String> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    // A pipe has no length until it has been read.
    let fits = file.metadata()?.len() <= MAX_BYTES
        && file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 <= MAX_BYTES;
    ensure!(fits, "it is larger than {} GiB", MAX_BYTES >> 30);

    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let bad = text.find(|it| it == '\0' || malformed && it == char::REPLACEMENT_CHARACTER);
    let line = bad.map(|at| text[..at].matches('\n').count() + 1);
    ensure!(
        line.is_none(),
        "line {} is not {} text. The file is in another encoding, or is not text: save it as UTF-8",
        line.unwrap_or_default(),
        encoding.name()
    );
    Ok(text.into_owned())
}
