//! The nested printout.

use candle_core::Tensor;

use super::node::Node;
use super::walk;
use super::walk::Kind;

/// `Block` for `my_crate::model::Block<f32>`.
pub fn short_name(type_name: &str) -> String {
    let path = type_name.split('<').next().unwrap_or(type_name);
    path.rsplit("::").next().unwrap_or(path).to_owned()
}

/// One line for each layer, with its parameter count if it has any.
pub fn tree<N: Node + ?Sized>(layer: &N) -> String {
    let mut text = format!("{}({}", layer.name(), layer.own_settings());
    let children = layer.own_children();
    for (name, child) in &children {
        text += &format!("\n({name}): {}", tree(*child)).replace('\n', "\n  ");
    }
    text += if children.is_empty() { ")" } else { "\n)" };

    let parameters = walk::unnamed(walk::distinct(walk::tensors(layer, Kind::Parameter)));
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
