//! The layers of a module, by type and path.
//!
//! Burn's visitors learn nothing of a layer without tensors, such as an activation. A derived `Debug` has
//! every layer's name, and `Module` requires `Debug`. A layer that prints itself otherwise is missed.

use std::fmt::Debug;

pub struct Layer<'a> {
    pub name: &'a str,
    pub path: String,
    /// The text from its name on.
    pub rest: &'a str,
}

/// The part of a path that the innermost bracket adds.
enum Step<'a> {
    Name(&'a str),
    Index(usize),
    /// An `Option` adds none.
    Nothing,
}

/// Calls `each` for every struct whose name is `wanted`.
pub fn layers(module: &impl Debug, wanted: impl Fn(&str) -> bool, mut each: impl FnMut(Layer)) {
    let text = format!("{module:?}").replace("::", "_");
    let (mut steps, mut rest) = (Vec::new(), text.as_str());
    while !rest.is_empty() {
        let is_end = |c: char| !c.is_alphanumeric() && c != '_';
        let (word, after) = rest.split_at(rest.find(is_end).unwrap_or(rest.len()));
        let mut after = after.chars();
        match (after.next(), steps.last_mut()) {
            (Some(':'), Some(Step::Name(field))) => *field = word,
            (Some('('), _) if word == "Some" => steps.push(Step::Nothing),
            (Some('('), _) if !word.is_empty() => steps.push(Step::Name(word)),
            (Some('(' | '['), _) => steps.push(Step::Index(0)),
            (Some('{'), _) => steps.push(Step::Name("")),
            (mark, _) => {
                if wanted(word) {
                    each(Layer {
                        name: word,
                        path: path(&steps),
                        rest,
                    });
                }
                match (mark, steps.last_mut()) {
                    (Some(','), Some(Step::Index(at))) => *at += 1,
                    (Some(')' | ']' | '}'), _) => _ = steps.pop(),
                    _ => {}
                }
            }
        }
        rest = after.as_str();
    }
}

fn path(steps: &[Step]) -> String {
    let parts = steps.iter().filter_map(|step| match step {
        Step::Name(name) => Some((*name).to_owned()),
        Step::Index(at) => Some(at.to_string()),
        Step::Nothing => None,
    });
    parts.collect::<Vec<_>>().join(".")
}
