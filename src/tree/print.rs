//! The nested printout.

use candle_core::Tensor;

use super::layer::Layer;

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
pub fn tree(layer: &dyn Layer) -> String {
    let mut text = format!("{}({}", layer.name(), layer.own_settings());
    let children = Vec::from_iter(layer.named_children().into_iter().map(|(name, child)| (name, tree(child))));
    for run in children.chunk_by(is_repeat) {
        let (first, child) = &run[0];
        let line = match run {
            [_, .., (last, _)] => format!("\n({first}-{last}): {} x {child}", run.len()),
            _ => format!("\n({first}): {child}"),
        };
        text += &line.replace('\n', "\n  ");
    }
    text += if children.is_empty() { ")" } else { "\n)" };

    let parameters = layer.parameters();
    let count: usize = parameters.iter().map(Tensor::elem_count).sum();
    let frozen: usize = parameters.iter().filter(|tensor| !tensor.is_variable()).map(Tensor::elem_count).sum();
    if count > 0 {
        text += &format!("  # {count} parameter{}", if count == 1 { "" } else { "s" });
    }
    if frozen > 0 {
        text += &format!(", {frozen} frozen");
    }
    text
}
