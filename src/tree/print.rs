//! The nested printout.

use std::collections::HashMap;

use super::layer::Layer;
use super::walk::{self, Kind, join};
use crate::tensor::ties;

/// `Block` for `my_crate::model::Block<f32>`.
#[inline(never)]
pub fn short_name(type_name: &str) -> String {
    let path = type_name.split('<').next().unwrap_or(type_name);
    path.rsplit("::").next().unwrap_or(path).to_owned()
}

/// Whether two children, each a name and a printout, are numbered in a row and print alike.
fn is_repeat((name, printout): &(String, String), (next_name, next_printout): &(String, String)) -> bool {
    name.parse::<u32>().is_ok_and(|number| (u64::from(number) + 1).to_string() == *next_name)
        && printout == next_printout
}

/// One line for each layer, with its parameter count if it has any. A run of equal layers is shown once.
#[inline(never)]
pub fn tree(root: &dyn Layer) -> String {
    subtree(root, "", &notes_on_ties(root))
}

/// By the path of each layer that has a parameter which is listed under another name.
fn notes_on_ties(root: &dyn Layer) -> HashMap<String, String> {
    let parameters = walk::tensors(root, Kind::Parameter);
    let mut notes = HashMap::<String, String>::new();
    for tie in ties(&parameters) {
        let (base, _) = tie.base();
        for (name, _) in tie.members().filter(|(name, _)| name != base) {
            let (path, own_name) = name.rsplit_once('.').unwrap_or(("", name));
            *notes.entry(path.into()).or_default() += &format!(", {own_name} tied to {base}");
        }
    }
    notes
}

fn subtree(layer: &dyn Layer, path: &str, notes: &HashMap<String, String>) -> String {
    let mut text = format!("{}({}", layer.name(), layer.own_settings());
    let printed = |(name, child): (String, _)| {
        let printout = subtree(child, &join(path, &name), notes);
        (name, printout)
    };
    let children = Vec::from_iter(layer.named_children().into_iter().map(printed));
    for run in children.chunk_by(is_repeat) {
        let (first, child) = &run[0];
        let line = match run {
            [_, .., (last, _)] => format!("\n({first}-{last}): {} x {child}", run.len()),
            _ => format!("\n({first}): {child}"),
        };
        text += &line.replace('\n', "\n  ");
    }
    text += if children.is_empty() { ")" } else { "\n)" };

    let count = layer.parameter_count();
    let frozen = walk::count_parameters(layer, |tensor| !tensor.track_op());
    if count > 0 {
        text += &format!("  # {count} parameter{}", if count == 1 { "" } else { "s" });
    }
    if frozen > 0 {
        text += &format!(", {frozen} frozen");
    }
    text + notes.get(path).map_or("", String::as_str)
}
