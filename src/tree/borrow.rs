//! Several layers of one tree, mutable at once.

use candle_core::{Result, bail};

use super::layer::Layer;
use super::walk::{self, holds, join};

pub fn disjoint<'a, const COUNT: usize>(
    root: &'a mut dyn Layer,
    paths: [&str; COUNT],
) -> Result<[&'a mut dyn Layer; COUNT]> {
    let known = walk::modules(root);
    for (index, path) in paths.iter().enumerate() {
        if !known.iter().any(|(name, _)| name == path) {
            bail!("{} has no layer at {path:?}", root.name())
        }
        if let Some(other) = paths[..index].iter().find(|other| holds(other, path) || holds(path, other)) {
            bail!("the layers at {other:?} and {path:?} overlap, so they can't both be borrowed")
        }
    }

    let mut found = paths.map(|_| None);
    let mut open = vec![(String::new(), root)];
    while let Some((path, layer)) = open.pop() {
        if let Some(index) = paths.iter().position(|wanted| *wanted == path) {
            found[index] = Some(layer);
        } else if paths.iter().any(|wanted| holds(&path, wanted)) {
            open.extend(layer.named_children_mut().into_iter().map(|(name, child)| (join(&path, &name), child)));
        }
    }
    if let Some(index) = found.iter().position(Option::is_none) {
        bail!("{:?} can't be borrowed: a layer above it doesn't implement `named_children_mut`", paths[index])
    }
    Ok(found.map(|layer| layer.expect("each was found")))
}
