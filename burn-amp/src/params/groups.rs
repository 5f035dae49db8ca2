//! Burn's `ParamGroup`, for parameters that may have several paths.

use burn::module::{ParamGroup, ParamId};
use serde_json::Value;

/// A tied parameter is in a group that names any of its places, and excludes none.
pub fn selects(group: &ParamGroup, id: ParamId, paths: &[impl AsRef<str>]) -> bool {
    let any =
        |test: &dyn Fn(Option<&str>) -> bool| paths.iter().any(|path| test(Some(path.as_ref())));
    if !any(&|path| group.matches(&id, path)) {
        return false;
    }
    // `exclude` takes what a group names, and ignores what that group excludes.
    let unnamed = ParamGroup::all().exclude(group.clone());
    !any(&|path| !unnamed.matches(&id, path) && !group.matches(&id, path))
}

/// A warning if `group`, or one of the exact paths that it lists, names none of `places`.
pub fn unmatched(setting: &str, group: &ParamGroup, places: &[(ParamId, &str)]) -> Option<String> {
    // A group shows what it was made from only to serde.
    let described = serde_json::to_value(group).unwrap_or_default();
    let mut missing = exact_paths(&described);
    missing.retain(|path| places.iter().all(|(_, known)| known != path));
    let matches = |(id, path): &(ParamId, &str)| group.matches(id, Some(path));
    let what = match (missing.is_empty(), missing.join("`, `")) {
        (false, missing) => format!("names `{missing}`, which is no parameter's path"),
        _ if places.iter().any(matches) => return None,
        _ => format!("matches no parameter: {}", described["matcher"]),
    };
    let example = |(_, path): &(_, _)| format!(". A path is like `{path}`");
    let example = places.first().map(example).unwrap_or_default();
    Some(format!("the group given to `{setting}` {what}{example}"))
}

fn exact_paths(group: &Value) -> Vec<&str> {
    match (group, &group["Exact"]) {
        (_, Value::Array(paths)) => paths.iter().filter_map(Value::as_str).collect(),
        (Value::Object(fields), _) => fields.values().flat_map(exact_paths).collect(),
        (Value::Array(parts), _) => parts.iter().flat_map(exact_paths).collect(),
        _ => Vec::new(),
    }
}
