//! Whether this thread's ops join the graph.

use std::cell::Cell;

use candle_core::{Result, Tensor, bail};

use super::detach::Returned;
use crate::tensor::{Time, with_value};

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
    /// When the outermost `no_grad` began.
    static NO_GRAD_SINCE: Cell<Option<Time>> = const { Cell::new(None) };
}

/// Runs `function` with this crate's ops building no graph on this thread: they keep nothing, and their outputs are
/// untracked. No tensor in its result is tracked, whatever ops made it, so the result must be
/// [`Detach`](super::Detach).
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_layers::{Generator, LinearOptions, autograd::no_grad};
/// # let model = LinearOptions::new(4, 2).build(DType::F32, &Device::Cpu, &mut Generator::new(0))?;
/// # let x = Tensor::ones((1, 4), DType::F32, &Device::Cpu)?;
/// let logits = no_grad(|| model.forward(&x))?;
/// assert!(!logits.track_op());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn no_grad<T: Returned>(function: impl FnOnce() -> T) -> T {
    let since = NO_GRAD_SINCE.get().filter(|_| !is_recording()).unwrap_or_else(Time::now);
    with_value(&NO_GRAD_SINCE, Some(since), || with_recording(false, function)).0.untracked()
}

/// Refuses to begin a pass from a tensor that one of candle's ops made under the `no_grad` that is still running. Its
/// graph has candle's ops and lacks ours, so it would give a part of the gradient.
pub fn check_not_made_under_no_grad(name: &str, output: &Tensor) -> Result<()> {
    let since = NO_GRAD_SINCE.get().filter(|_| !is_recording());
    if output.track_op() && since.is_some_and(|since| Time::of(output) > since) {
        bail!("{name}: the output was made under `no_grad`; run the forward pass outside it")
    }
    Ok(())
}

pub fn with_recording<T>(recording: bool, function: impl FnOnce() -> T) -> T {
    with_value(&RECORDING, recording, function).0
}

pub fn is_recording() -> bool {
    RECORDING.get()
}

/// Whether an op that reads `tensor` now must compute a gradient for it.
pub fn requires_grad(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float() && is_recording()
}

/// Whether candle records the backward passes of its own ops. Like candle, it reads the setting once on each thread.
pub fn candle_creates_graph() -> bool {
    thread_local! {
        static CREATES: bool =
            std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|text| !text.is_empty() && text != "0");
    }
    CREATES.with(|creates| *creates)
}
