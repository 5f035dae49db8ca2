//! Users' text, on its way in and out.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};

const MAX_BYTES: u64 = 1 << 30;

/// The start of Isaac Newton's *Opticks* (fourth edition, 1730), which is in the public domain.
/// Suzanne Lybarger, steve harris, Josephine Paolucci and the Distributed Proofreaders transcribed it.
pub const OPTICKS: &str = include_str!("../language/opticks.txt");

/// Control characters are spelled out, so that a text cannot drive the terminal.
pub fn harmless(text: impl Iterator<Item = char>) -> String {
    let spell = |it: char| match it.is_control() && !"\n\t".contains(it) {
        true => it.escape_default().to_string(),
        false => it.to_string(),
    };
    text.map(spell).collect()
}

/// UTF-8, or whatever a byte order mark says. Every line ends in a line feed.
pub fn read_text(path: &Path) -> Result<String> {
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
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
