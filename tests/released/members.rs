//! The forms of `impl_layer!` that rename fields and take generics, and several children borrowed at once.

use candle_core::{Result, Tensor};
use candle_layers::{Layer, Linear, impl_layer};

use crate::check::{names, vector};
use crate::making::line;

#[derive(Clone)]
struct Scale {
    factor: Tensor,
}

impl_layer!(Scale { factor as "weight" });

#[derive(Clone)]
struct Residual<A> {
    inner: A,
    head: Linear,
    mask: Tensor,
    mode: bool,
}

impl_layer!(
    impl<A: Layer + Clone> Layer for Residual<A> { inner as "self", head }, buffers: { mask as "bias" }, training: mode
);

pub fn run() -> Result<()> {
    let inner = Scale { factor: vector(&[2.0]) };
    let mut block = Residual { inner, head: line(), mask: vector(&[1.0]), mode: true };
    assert_eq!(names(block.named_parameters()), ["self.weight", "head.weight", "head.bias"]);
    assert_eq!(names(block.named_buffers()), ["bias"]);
    assert_eq!(names(<dyn Layer>::named_children_mut(&mut block)), ["self", "head"]);

    let [head, inner] = block.modules_at_mut(["head", "self"])?;
    head.eval();
    assert_eq!(inner.name(), "Scale");
    assert!(block.mode && !block.head.is_training());
    assert!(block.modules_at_mut(["", "head"]).is_err());
    Ok(())
}
