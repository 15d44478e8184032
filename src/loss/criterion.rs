//! What every loss's options can do.

use candle_core::{Result, Tensor, bail};

/// A loss of an input and a target.
pub trait Criterion {
    /// Checks the options and the tensors, and gives the loss.
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor>;
}

/// A loss of any number of tensors, in the order in which PyTorch's class takes them.
pub trait AnyCriterion {
    fn loss_of(&self, tensors: &[&Tensor]) -> Result<Tensor>;
}

impl<C: Criterion> AnyCriterion for C {
    fn loss_of(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        let [input, target] = named(["input", "target"], tensors)?;
        self.loss(input, target)
    }
}

/// The `tensors`, if there is one for each of `names`.
pub fn named<'a, const N: usize>(names: [&str; N], tensors: &[&'a Tensor]) -> Result<[&'a Tensor; N]> {
    let Ok(tensors) = tensors.try_into() else {
        bail!("Loss: it takes {N} tensors ({}), not {}; give them to `forward_many`", names.join(", "), tensors.len())
    };
    Ok(tensors)
}
