//! The leaky ReLU whose slopes are learnt.

use candle_core::{DType, Device, Module, Result, Tensor, Var, bail};

use super::piecewise::{leak, leaky};
use crate::config::{Options, options, require};
use crate::kernel::{
    Kernel, Launch, Map, Real, check_same_dtype, compute_dtype, keeps_backward_graph, overwrite, record, sum_columns,
    sum_rows, times,
};
use crate::random::Generator;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

/// Reading a config allocates the weight, so its size needs a limit.
const MAX_CHANNELS: usize = 1 << 20;

options! {
    /// The options of [`PReLU`].
    #[derive(Copy)]
    PReLUOptions {
        /// 1 for a shared slope, or the number of channels (dimension 1) for a slope each.
        num_parameters: usize = 1,
        /// The slopes' first value.
        init: f64 = 0.25,
    }
    check { require!(num_parameters <= MAX_CHANNELS, num_parameters, "at most {MAX_CHANNELS}"); }
}

/// `x` if `x > 0`, and otherwise `weight · x`, with a learnt weight that is shared or per channel.
///
/// The weight starts as f32 on the CPU. [`to_dtype`](Layer::to_dtype) and [`to_device`](Layer::to_device) move it.
#[derive(Clone, Debug)]
pub struct PReLU {
    options: PReLUOptions,
    weight: Tensor,
    mode: Mode,
}

impl PReLU {
    /// A module with these options, if they are valid.
    pub fn new(options: PReLUOptions) -> Result<Self> {
        let options = options.checked("PReLU")?;
        let weight =
            Var::from_vec(vec![options.init as f32; options.num_parameters], options.num_parameters, &Device::Cpu)?;
        Ok(Self { options, weight: weight.into_inner(), mode: Mode::default() })
    }

    /// A module around a vector of slopes, such as one from a `VarBuilder`.
    pub fn from_weight(weight: Tensor) -> Result<Self> {
        let options = PReLUOptions::default().num_parameters(weight.dims1()?);
        Ok(Self { options, weight, mode: Mode::default() })
    }

    /// The options.
    pub fn options(&self) -> &PReLUOptions {
        &self.options
    }

    /// Replaces the options. The weight keeps its size, and takes a new `init` at the next [`reset`](Layer::reset).
    pub fn set_options(&mut self, options: PReLUOptions) -> Result<()> {
        let (old, new) = (self.options.num_parameters, options.num_parameters);
        if new != old {
            bail!("PReLU: num_parameters can't change from {old} to {new}; make a new module")
        }
        self.options = options.checked("PReLU")?;
        Ok(())
    }

    /// The slopes.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }
}

impl Default for PReLU {
    fn default() -> Self {
        Self::new(PReLUOptions::default()).expect("the default options are valid")
    }
}

/// Compares the options.
impl PartialEq for PReLU {
    fn eq(&self, other: &Self) -> bool {
        self.options == other.options
    }
}

impl Module for PReLU {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        prelu(x, &self.weight)
    }
}

impl Layer for PReLU {
    stored_mode!();
    crate::impl_layer!(@members weight: Parameter,);

    fn own_settings(&self) -> String {
        format!("num_parameters={}", self.options.num_parameters)
    }

    fn reset_own(&mut self, _: &mut Generator) -> Result<()> {
        overwrite(&self.weight, &Tensor::full(self.options.init, self.weight.shape(), &Device::Cpu)?)
    }
}

display_as_layer!(PReLU);

/// `x` if `x > 0`, and otherwise `weight · x`. The weight has one element, or one for each channel (dimension 1).
///
/// The weight's gradient is summed in a fixed order, so it is the same on every run.
pub fn prelu(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    const FORWARD: Kernel = Kernel::map::<Forward, _, _, _>();
    const BACKWARD: Kernel = Kernel::map::<Backward, _, _, _>();

    let (count, channels) = (weight.elem_count(), x.dims().get(1).copied().unwrap_or(1));
    if weight.rank() > 1 || (count != 1 && count != channels) {
        bail!(
            "prelu: a weight of shape {:?} doesn't fit the {channels} channels of shape {:?}",
            weight.dims(),
            x.dims()
        )
    }
    check_same_dtype("prelu", ("input", x), ("weight", weight))?;
    let spread = Vec::from_iter((1..x.rank()).map(|dim| if dim == 1 { count } else { 1 }));
    if keeps_backward_graph() && x.dtype().is_float() && x.elem_count() > 0 {
        // Plain ops, whose backward passes are in the graph too.
        let factor =
            x.detach().gt(0.0)?.where_cond(&x.ones_like()?, &weight.reshape(spread)?.broadcast_as(x.shape())?)?;
        return x * factor;
    }
    let slopes = weight.detach().reshape(spread)?;
    let [y] = Launch::new("prelu", &FORWARD, x).read(x)?.read(&slopes)?.write(x.dtype()).run()?;

    let (input, shape, learnt) = (x.detach(), weight.shape().clone(), weight.track_op());
    record("prelu", &[x, weight], y, move |_, grad| {
        let launch = Launch::new("prelu", &BACKWARD, &input).read(&input)?.read(&slopes)?.read(grad)?;
        let [by_x, terms] = launch.write(input.dtype()).write(compute_dtype(input.dtype())).run()?;
        let by_weight = learnt.then(|| sum_by_channel(&terms.into_tensor(), count, input.dtype())?.reshape(&shape));
        Ok(vec![Some(by_x.into_tensor()), by_weight.transpose()?])
    })
}

fn sum_by_channel(terms: &Tensor, channels: usize, dtype: DType) -> Result<Tensor> {
    let (batch, sample) = match terms.dims() {
        [batch, sample @ ..] if !sample.is_empty() => (*batch, sample.iter().product()),
        _ => (1, terms.elem_count()),
    };
    let by_position = sum_columns(&terms.reshape((batch, sample))?, terms.dtype())?;
    Ok(sum_rows(&by_position.reshape((channels, sample / channels.max(1)))?, 1, dtype)?.into_tensor())
}

struct Forward;

impl Map<2, 1, 0> for Forward {
    #[inline(always)]
    fn apply<R: Real>([x, slope]: [R; 2], _: [R; 0]) -> [R; 1] {
        [leaky(x, slope)]
    }
}

struct Backward;

impl Map<3, 2, 0> for Backward {
    #[inline(always)]
    fn apply<R: Real>([x, slope, grad]: [R; 3], _: [R; 0]) -> [R; 2] {
        [R::select(x.is_nan(), x, leak(x, grad, slope)), R::select(x.greater(0.0), 0.0, times(x, grad))]
    }
}
