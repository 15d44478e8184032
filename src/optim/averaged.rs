//! A moving average of a model's weights.

use candle_core::{DType, Device, ModuleT, Result, Tensor, bail};

use super::lerp::move_toward;
use crate::backend::run_together;
use crate::config::{Options, options, require};
use crate::tensor::{Named, assign, elements, increment, is_half};
use crate::tree::Layer;

const NAME: &str = "AveragedModel";

options! {
    /// The options of an [`AveragedModel`].
    #[derive(Copy)]
    AveragedModelOptions {
        /// How much of the average each update keeps, as in PyTorch's `get_ema_multi_avg_fn`. With none, all updates
        /// weigh the same.
        decay: Option<f64> as f64 = None,
        /// Whether the buffers, such as BatchNorm's statistics, are averaged too. Otherwise they are copied.
        use_buffers: bool = false,
    }
    check { require!(decay.is_none_or(|decay| (0.0..=1.0).contains(&decay)), decay, "from 0 to 1"); }
}

/// PyTorch's `swa_utils.AveragedModel`: a frozen copy of a model, whose weights are the average of its own.
///
/// It starts in evaluation mode. Half types are averaged in f32, since they would lose the small updates. It is a
/// [`Layer`] with PyTorch's names, so `save` and `load` resume it.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_layers::{Generator, LinearOptions};
/// use candle_layers::optim::{AveragedModel, AveragedModelOptions};
///
/// # let model = LinearOptions::new(4, 2).build(DType::F32, &Device::Cpu, &mut Generator::new(0))?;
/// # let x = Tensor::ones((1, 4), DType::F32, &Device::Cpu)?;
/// let mut average = AveragedModel::new(&model, AveragedModelOptions::default().decay(0.999))?;
/// average.update_parameters(&model)?; // after each step
/// let y = average.module().forward(&x)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct AveragedModel<M> {
    module: M,
    n_averaged: Tensor,
    options: AveragedModelOptions,
}

crate::impl_layer!(impl<M: Layer + Clone> Layer for AveragedModel<M> { module }, buffers: { n_averaged });

impl<M: Layer + Clone> AveragedModel<M> {
    /// An average of no updates yet, which has the weights that `model` has now.
    pub fn new(model: &M, options: AveragedModelOptions) -> Result<Self> {
        let options = options.checked(NAME)?;
        let mut module = model.inference_copy()?.deep_clone()?;
        if module.parameters().iter().chain(&module.buffers()).any(|tensor| is_half(tensor.dtype())) {
            module.to_dtype(DType::F32)?;
        }
        Ok(Self { module, n_averaged: Tensor::new(0i64, &Device::Cpu)?, options })
    }

    /// The model that has the average.
    pub fn module(&self) -> &M {
        &self.module
    }

    /// Moves the average toward `model`. The first update copies it.
    pub fn update_parameters(&mut self, model: &M) -> Result<()> {
        update(&self.module, model, &self.n_averaged, self.options)
    }
}

impl<M: ModuleT> ModuleT for AveragedModel<M> {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.module.forward_t(x, train)
    }
}

fn update(average: &dyn Layer, model: &dyn Layer, n_averaged: &Tensor, options: AveragedModelOptions) -> Result<()> {
    let count = elements::<f64>(n_averaged)?[0];
    let rate = options.decay.filter(|_| count > 0.0).map_or((count + 1.0).recip(), |decay| 1.0 - decay);
    let parameters = paired(average.named_parameters(), model.named_parameters())?;
    let buffers = paired(average.named_buffers(), model.named_buffers())?;

    let mut launches = Vec::new();
    let mut integers = Vec::new();
    for (pairs, rate) in [(&parameters, rate), (&buffers, if options.use_buffers { rate } else { 1.0 })] {
        for (mean, values) in pairs {
            match mean.dtype().is_float() {
                true => launches.push(move_toward(NAME, mean, values, rate)?),
                false => integers.push((mean, values)),
            }
        }
    }
    run_together(launches)?;
    integers.into_iter().try_for_each(|(own, values)| assign(own, values))?;
    increment(n_averaged)
}

/// Each of the average's tensors with the model's, if they all fit.
fn paired(averages: Vec<Named>, of_model: Vec<Named>) -> Result<Vec<(Tensor, Tensor)>> {
    if averages.len() != of_model.len() {
        bail!(
            "{NAME}: the model has {} tensors where it had {}; make the average again",
            of_model.len(),
            averages.len()
        )
    }
    let pair = |((name, mean), (own_name, values)): (Named, Named)| {
        if name != own_name || mean.shape() != values.shape() || !mean.device().same_device(values.device()) {
            bail!("{NAME}: the model has {own_name} ({values:?}) where it had {name} ({mean:?})")
        }
        if is_half(mean.dtype()) {
            bail!("{NAME}: {name} has been cast to a half type, which would lose the updates; cast a clone instead")
        }
        Ok((mean, values))
    };
    averages.into_iter().zip(of_model).map(pair).collect()
}
