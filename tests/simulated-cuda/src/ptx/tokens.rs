//! PTX's words and punctuation.

use crate::Result;

/// The text that is left, cut on demand.
#[derive(Clone)]
pub struct Tokens<'a> {
    rest: &'a str,
    pub line: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            rest: text,
            line: 1,
        }
    }

    fn advance(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.line += taken.bytes().filter(|it| *it == b'\n').count();
        self.rest = rest;
        taken
    }

    pub fn skip_line(&mut self) {
        self.advance(self.rest.find('\n').unwrap_or(self.rest.len()));
    }

    /// A word with its dots, a string, or one other character. It is empty at the end.
    pub fn next(&mut self) -> &'a str {
        loop {
            self.advance(self.rest.len() - self.rest.trim_start().len());
            if self.rest.starts_with("//") {
                self.skip_line();
            } else if self.rest.starts_with("/*") {
                self.advance(self.rest.find("*/").map_or(self.rest.len(), |at| at + 2));
            } else {
                break;
            }
        }
        let bytes = self.rest.as_bytes();
        let mut len = 0;
        loop {
            match bytes[len..] {
                [b':', b':', ..] => len += 2,
                [it, ..] if it.is_ascii_alphanumeric() || b"_$%.".contains(&it) => len += 1,
                _ => break,
            }
        }
        let other = match self.rest.strip_prefix('"') {
            Some(string) => string.find('"').map_or(1, |at| at + 2),
            None => self.rest.chars().next().map_or(0, char::len_utf8),
        };
        self.advance(if len > 0 { len } else { other })
    }

    pub fn peek(&self) -> &'a str {
        self.clone().next()
    }

    /// Takes the next token if it is `token`.
    pub fn eat(&mut self, token: &str) -> bool {
        let mut after = self.clone();
        let found = after.next() == token;
        if found {
            *self = after;
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        match self.next() {
            found if found == token => Ok(()),
            found => Err(format!("expected `{token}`, found `{found}`")),
        }
    }

    pub fn skip_past(&mut self, token: &str) {
        while ![token, ""].contains(&self.next()) {}
    }

    /// Skips the next braces and all in them, or else the rest of the statement.
    pub fn skip_block(&mut self) {
        let mut depth = 0;
        loop {
            match (self.next(), depth) {
                ("", _) | (";", 0) | ("}", 1) => return,
                ("{", _) => depth += 1,
                ("}", _) => depth -= 1,
                _ => {}
            }
        }
    }

    /// The bits of an integer or of a float in hexadecimal.
    pub fn number(&mut self) -> Result<u64> {
        let negative = self.eat("-");
        let word = self.next();
        let value = match word.split_at_checked(2) {
            Some(("0f" | "0F" | "0d" | "0D", bits)) if !negative => u64::from_str_radix(bits, 16),
            Some(("0x" | "0X", digits)) => u64::from_str_radix(digits.trim_end_matches('U'), 16),
            _ => word.trim_end_matches('U').parse(),
        };
        let value = value.map_err(|_| format!("`{word}` is not a number that it knows"))?;
        Ok(if negative {
            value.wrapping_neg()
        } else {
            value
        })
    }

    /// Items with commas between them, up to and with `end`.
    pub fn list<T>(
        &mut self,
        end: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}
