//! The nested printout.

use std::fmt;

use super::layer::Layer;

/// `Block` for `my_crate::model::Block<f32>`.
pub fn short_name(type_name: &str) -> String {
    let path = type_name.split('<').next().unwrap_or(type_name);
    path.rsplit("::").next().unwrap_or(path).to_owned()
}

/// One line for each layer, with its parameter count if it has any.
pub fn tree(layer: &dyn Layer) -> String {
    let mut text = format!("{}({}", layer.name(), layer.own_settings());
    let children = layer.named_children();
    for (name, child) in &children {
        text += &format!("\n({name}): {}", tree(*child)).replace('\n', "\n  ");
    }
    text += if children.is_empty() { ")" } else { "\n)" };

    let (count, trainable) = (layer.parameter_count(), layer.trainable_variables());
    let frozen = count - trainable.iter().map(|variable| variable.elem_count()).sum::<usize>();
    if count > 0 {
        text += &format!("  # {count} parameter{}", if count == 1 { "" } else { "s" });
    }
    if frozen > 0 {
        text += &format!(", {frozen} frozen");
    }
    text
}

/// A layer with no children prints as in PyTorch, and any other as its [`summary`](Layer::summary).
impl fmt::Display for dyn Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.children().is_empty() {
            write!(f, "{}({})", self.name(), self.own_settings())
        } else {
            f.write_str(&tree(self))
        }
    }
}

impl fmt::Debug for dyn Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! display_as_layer {
    ($type:ty) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                std::fmt::Display::fmt(self as &dyn $crate::tree::Layer, f)
            }
        }
    };
}
pub(crate) use display_as_layer;
