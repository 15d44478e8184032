//! Our backward kernels alone, for tests and benchmarks.

use candle_core::{Result, Tensor, bail};

use super::gradient::Gradient;
use super::node::{Edge, ancestors_since, next_serial};
use super::outputs::edge_of;
use super::pass::Pass;

type InputGradients = Vec<Option<Tensor>>;

/// The output of `forward`, and the backward pass of this crate's ops in it as a function of the output's gradient.
/// That gives one entry for each input that those ops took from elsewhere, in the order in which they took them.
pub fn isolate_backward(
    forward: impl FnOnce() -> Result<Tensor>,
) -> Result<(Tensor, impl Fn(&Tensor) -> Result<InputGradients>)> {
    let first = next_serial();
    let output = forward()?;
    let end = edge_of(&output)?;
    let nodes = ancestors_since(first, end.producer().map(|producer| producer.node.clone()));
    if nodes.is_empty() {
        bail!("no op of this crate was recorded")
    }
    let is_inside = move |edge: &Edge| edge.producer().is_some_and(|producer| producer.node.serial >= first);
    Ok((output, move |grad: &Tensor| {
        let mut pass = Pass::default();
        pass.accumulate(&end, Gradient::shared(grad.clone()).into())?;
        let mut gradients = Vec::new();
        for node in nodes.iter().rev() {
            let mut outside = Vec::new();
            pass.run_with(node, |pass, edge, term| {
                match term {
                    Some(term) if is_inside(edge) => pass.accumulate(edge, term)?,
                    Some(term) => outside.push(Some(term.evaluate()?.into_tensor())),
                    None if is_inside(edge) => {}
                    None => outside.push(None),
                }
                Ok(())
            })?;
            gradients.splice(..0, outside);
        }
        Ok(gradients)
    }))
}
